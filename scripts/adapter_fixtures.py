"""Trains the LoRA adapters in tests/fixtures/adapters with peft, and records the answers of its merged models.

It needs torch, transformers and peft.
"""

import os
from typing import Any

import torch
from make_fixtures import FIXTURES, PROMPTS, STORY, Json, record, search
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

NEW_TOKENS = ["<keeper>", "<lamp>"]
QUERIES: Json = {"target_modules": ["q_proj"]}

# The base and the options of each adapter. tiny-gpt2 and tiny-llama have tied tables, and the others do not.
ADAPTERS: dict[str, tuple[str, Json]] = {
    "patterns": (
        "tiny-gpt2",
        {
            "target_modules": ["c_attn", "c_proj", "c_fc"],
            "rank_pattern": {"mlp.c_proj": 3, r"^transformer\.h\.1\.attn\.c_attn": 1},
            "alpha_pattern": {"c_fc": 9, r"0\.attn\.c_(proj|attn)": 1.5},
            "bias": "all",
        },
    ),
    "rslora": ("tiny-llama", {"target_modules": "all-linear", "use_rslora": True}),
    "biases": ("odd-llama", {"target_modules": ["k_proj", "up_proj"], "lora_bias": True, "bias": "lora_only"}),
    "saved-head": ("tiny-llama", QUERIES | {"modules_to_save": ["lm_head", "norm"]}),
    "saved-embeddings": ("tiny-llama", QUERIES | {"modules_to_save": ["embed_tokens"]}),
    "saved-tied": ("tiny-llama", QUERIES | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-wte": ("tiny-gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["wte"], "ensure_weight_tying": True}),
    "resized": ("tiny-llama", QUERIES),
    "resized-saved": ("tiny-llama", QUERIES | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "tables": ("tiny-qwen2", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-head": ("tiny-llama", {"target_modules": ["lm_head"]}),
    "tied-tables": ("tiny-llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "gpt-neox": ("tiny-gpt-neox", {"target_modules": "all-linear", "modules_to_save": ["embed_in"]}),
    "gpt-neo": ("tiny-gpt-neo", {"target_modules": "all-linear"}),
    "opt": ("odd-opt", {"target_modules": "all-linear", "modules_to_save": ["embed_tokens"]}),
    "gemma3": ("multimodal-gemma3", QUERIES | {"modules_to_save": ["lm_head"]}),
}


def train(name: str, base: str, options: Json) -> Any:
    """Returns the tokenizer."""
    torch.manual_seed(len(name))
    folder, base = FIXTURES / "adapters" / name, f"tests/fixtures/{base}"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if name.startswith("resized"):
        tokenizer.add_tokens(NEW_TOKENS)
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=5, **options))
    tokens = torch.tensor([tokenizer.encode(STORY)[:100]])
    optimizer = torch.optim.Adam([values for values in model.parameters() if values.requires_grad], lr=0.02)
    for _ in range(5):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.save_pretrained(folder, save_embedding_layers=name.startswith(("resized", "tied-head")))
    (folder / "README.md").unlink()
    return tokenizer


def answers(name: str, tokenizer: Any) -> Json:
    model = AutoPeftModelForCausalLM.from_pretrained(FIXTURES / "adapters" / name, dtype=torch.float32)
    merged = model.merge_and_unload().eval().requires_grad_(False)
    cases = []
    for prompt in (PROMPTS[0], f"The{NEW_TOKENS[0]} read it"):
        tokens = tokenizer.encode(prompt)
        searches = [search(merged, tokens, {"temperature": 0}, {}, [])]
        cases.append({"prompt": prompt, "tokens": tokens, "searches": searches})
    return {"cases": cases, "text": "", "perplexities": []}


def main() -> None:
    # An adapter names its base as it was given, and the tests run from here.
    os.chdir(FIXTURES.parent.parent)
    record("adapters", {name: answers(name, train(name, *setup)) for name, setup in ADAPTERS.items()})


if __name__ == "__main__":
    main()
