"""Makes the tiny checkpoints in tests/fixtures, and records what transformers answers for them and for real GPT-2.

Run it from anywhere, with torch and transformers installed. It downloads gpt2 and distilgpt2.
"""

import json
import math
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
END = "<|endoftext|>"
STORY = (
    "The lighthouse keeper found a letter under the lamp. It had no name on it, and the ink was still wet. "
    "She read it twice, put the kettle on, and went out to look at the sea. There was no boat on the water, "
    "and there had been none for nine days. The letter asked her to leave the light off for one night."
)
PROMPTS = ["The lighthouse keeper found", "", "Café ☕ 1,234\n\n  don't", STORY[:150]]
REAL_MODELS = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}

Json = dict[str, Any]

# Our settings, and what transformers calls them.
SEARCHES: list[tuple[Json, Json]] = [
    ({"temperature": 0}, {}),
    ({"temperature": 0, "repetition_penalty": 1.3}, {"repetition_penalty": 1.3}),
    ({"temperature": 0, "no_repeat_ngram": 2}, {"no_repeat_ngram_size": 2}),
    ({"beams": 4, "samples": 4}, {"num_beams": 4, "num_return_sequences": 4}),
    (
        {"beams": 3, "samples": 2, "length_penalty": 0.5, "repetition_penalty": 1.2},
        {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5, "repetition_penalty": 1.2},
    ),
]


def train_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=331, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([STORY], trainer)
    return tokenizer


def random_model(seed: int, **options: Any) -> GPT2LMHeadModel:
    """Biases and gains are random too, or leaving one out would go unnoticed."""
    torch.manual_seed(seed)
    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, n_positions=128, **options)).eval()
    with torch.no_grad():
        for name, values in model.named_parameters():
            values.normal_(1.0 if ".ln_" in name and name.endswith("weight") else 0.0, 0.25)
    return model


def search(model: Any, tokens: list[int], ours: Json, theirs: Json, ends: list[int]) -> Json:
    all_ends = [model.config.eos_token_id, *ends]
    output = model.generate(
        torch.tensor([tokens]),
        attention_mask=torch.ones(1, len(tokens), dtype=torch.long),
        do_sample=False,
        max_new_tokens=16,
        eos_token_id=all_ends,
        pad_token_id=all_ends[0],
        return_dict_in_generate=True,
        output_scores=True,
        **theirs,
    )
    choices = []
    for index, sequence in enumerate(output.sequences.tolist()):
        new = sequence[len(tokens) :]
        new = new[: next((at for at, token in enumerate(new) if token in all_ends), len(new))]
        choice: Json = {"token_ids": new, "logprobs": [round(x, 5) for x in logprobs(model, tokens + new, len(tokens))]}
        if "num_beams" in theirs:
            choice["score"] = round(output.sequences_scores[index].item(), 5)
        choices.append(choice)
    return {"settings": {**ours, "max_tokens": 16, "stop_token_ids": ends, "logprobs": 0}, "choices": choices}


def logprobs(model: Any, tokens: list[int], first: int) -> list[float]:
    rows = model(torch.tensor([tokens[:-1] or tokens])).logits[0].double().log_softmax(-1)
    return [rows[at - 1, tokens[at]].item() for at in range(first, len(tokens))]


def perplexity(model: Any, tokens: list[int], stride: int) -> Json:
    scores: list[float] = []
    reached = 0
    for start in range(0, len(tokens), stride):
        window = tokens[start : start + model.config.n_positions]
        scores += logprobs(model, window, max(1, reached - start))
        reached = start + len(window)
    return {"stride": stride, "tokens": len(scores), "perplexity": math.exp(-sum(scores) / len(scores))}


def answers(model: Any, tokenizer: Tokenizer, with_logits: bool) -> Json:
    cases = []
    for prompt in PROMPTS:
        tokens = tokenizer.encode(prompt).ids or [model.config.bos_token_id]
        logits = model(torch.tensor([tokens])).logits[0, -1]
        # A likely token as an extra end token makes beams finish at different lengths.
        ends = [logits.topk(3).indices[2].item()]
        case: Json = {"prompt": prompt, "tokens": tokens}
        case["searches"] = [search(model, tokens, ours, theirs, ends) for ours, theirs in SEARCHES]
        if with_logits:
            case["logits"] = [round(logit, 5) for logit in logits.tolist()]
        cases.append(case)
    text = " ".join([STORY] * 2)
    strides = [perplexity(model, tokenizer.encode(text).ids, stride) for stride in (128, 50)]
    return {"cases": cases, "text": text, "perplexities": strides}


def record(name: str, content: Json) -> None:
    (FIXTURES / "answers").mkdir(exist_ok=True)
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    (FIXTURES / "answers" / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer = train_tokenizer()
    size = tokenizer.get_vocab_size()

    plain = random_model(1, vocab_size=size, n_embd=48, n_head=2, n_layer=2)
    plain.save_pretrained(FIXTURES / "tiny-gpt2")
    tokenizer.save(str(FIXTURES / "tiny-gpt2" / "tokenizer.json"), pretty=False)
    record("tiny-gpt2", answers(plain, tokenizer, with_logits=True))

    # Every option that changes the maths, in the oldest files that we read.
    odd = random_model(
        2,
        vocab_size=size,
        n_embd=20,
        n_head=4,
        n_layer=3,
        n_inner=35,
        activation_function="gelu",
        layer_norm_epsilon=0.01,
        scale_attn_weights=False,
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
    )
    odd.config.save_pretrained(FIXTURES / "odd-gpt2")
    torch.save(odd.state_dict(), FIXTURES / "odd-gpt2" / "pytorch_model.bin")
    tokenizer.model.save(str(FIXTURES / "odd-gpt2"))
    record("odd-gpt2", answers(odd, tokenizer, with_logits=True))

    for name, repository in REAL_MODELS.items():
        model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32).eval()
        record(name, answers(model, AutoTokenizer.from_pretrained(repository).backend_tokenizer, with_logits=False))


if __name__ == "__main__":
    main()
