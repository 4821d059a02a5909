"""Times transformers for gpu-check. It takes the sizes of `nextok bench`, and prints the same rates as JSON lines."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def time_phases(model: Any, prompts: Any, steps: int) -> tuple[float, float]:
    """The seconds of the prefill and of greedy decoding. Each token comes back to the host, as it must in a stream."""
    marks, tokens, cache = [time.perf_counter()], prompts, None
    with torch.inference_mode():
        for _ in range(1 + steps):
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            tokens.tolist()
            marks.append(time.perf_counter())
    return marks[1] - marks[0], marks[-1] - marks[1]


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
