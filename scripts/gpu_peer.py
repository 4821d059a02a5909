"""Times transformers for gpu-check. It takes the sizes of `nextok bench`, and prints the same rates as JSON lines."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, logging

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def seconds_for(model: Any, prompts: Any, tokens: int) -> float:
    """The time until so many greedy tokens are back on the host."""
    started, mask = time.perf_counter(), torch.ones_like(prompts)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(prompts, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths).tolist()
    return time.perf_counter() - started


def time_phases(model: Any, prompts: Any, steps: int) -> tuple[float, float]:
    """The seconds of the prefill, and of the decoding steps after it."""
    prefill = seconds_for(model, prompts, 1)
    return prefill, seconds_for(model, prompts, 1 + steps) - prefill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("device")
    parser.add_argument("weights", help="a list of f32, f16 and bf16")
    parser.add_argument("-p", dest="prompt", type=int, required=True)
    parser.add_argument("-n", dest="steps", type=int, required=True)
    parser.add_argument("-b", dest="batches", required=True)
    parser.add_argument("-r", dest="repeats", type=int, required=True)
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    for weights in arguments.weights.split(","):
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=TYPES[weights]).to(arguments.device)
        for batch in map(int, arguments.batches.split(",")):
            prompts = torch.randint(model.config.vocab_size, (batch, arguments.prompt), device=arguments.device)
            # The first run is a warm-up.
            runs = [time_phases(model, prompts, arguments.steps) for _ in range(1 + arguments.repeats)][1:]
            prefill, decode = map(statistics.median, zip(*runs, strict=True))
            rates = {
                "prefill_tokens_per_s": batch * arguments.prompt / prefill,
                "decode_tokens_per_s": batch * arguments.steps / decode,
            }
            print(json.dumps({"device": "transformers", "weights": weights, "batch": batch} | rates), flush=True)


if __name__ == "__main__":
    main()
