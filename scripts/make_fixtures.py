"""Makes the tiny checkpoints in tests/fixtures, and records what transformers answers for them and for real models.

Run it from anywhere with torch and transformers installed, naming gpt2, llama or others. It downloads the real ones.
Names of checkpoints after others make only those.
With the name variants, it records the answers for the other ways in which the tiny ones can be saved.
With published and a folder that has NAME/config.json for some real models, it records their options and sizes.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import family_fixtures
import torch
import variant_fixtures
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
END = "<|endoftext|>"
STORY = (
    "The lighthouse keeper found a letter under the lamp. It had no name on it, and the ink was still wet. "
    "She read it twice, put the kettle on, and went out to look at the sea. There was no boat on the water, "
    "and there had been none for nine days. The letter asked her to leave the light off for one night."
)
PROMPTS = ["The lighthouse keeper found", "", "Café ☕ 1,234\n\n  don't", STORY[:150]]
REAL_MODELS = {
    "gpt2": {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"},
    "llama": {f"smollm2-{size}m-instruct": f"HuggingFaceTB/SmolLM2-{size}M-Instruct" for size in (135, 360)},
    "others": {
        "pythia-160m": "EleutherAI/pythia-160m",
        "gpt-neo-125m": "EleutherAI/gpt-neo-125m",
        "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
    },
}
CONVERSATIONS = [
    [{"role": "user", "content": "Café ☕ <b>&\n"}],
    [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "Who found it?"},
        {"role": "assistant", "content": "<think>Hm.</think>\n The keeper."},
        {"role": "user", "content": "[When?]", "name": 'Ann "é"'},
    ],
]
PLAIN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BRACKET_TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'tool' %}
        {{ raise_exception('This model has no tools') }}
    {% elif message.role == 'assistant' %}
        {% generation %}{{ message['content'] | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
 [{{ message.role.upper() }}] {{ message.content | trim }} [END]
    {% endif %}
{% endfor %}
"""
PYTHONIC_TEMPLATE = """\
{%- set found = namespace(last=none) %}
{%- for message in messages[::-1] %}
    {%- if found.last is none and message.role == 'user' and message.content.startswith('[') %}
        {%- set found.last = messages | length - loop.index %}
    {%- endif %}
{%- endfor %}
{%- if tools %}tools{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ ' ' ~ found.last ~ ' ' ~ loop.last ~ '\\n' }}
    {%- if loop.index0 == found.last %}
        {{- message | tojson }}{{ [1, {'a': '<'}] | tojson(indent=1) }}
    {%- else %}
        {{- message.content.split('</think>')[-1].lstrip('\\n').strip() }}
    {%- endif %}
    {{- '<|im_end|>' }}
{%- endfor %}
{{- strftime_now('%Y') | length }}
"""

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


def train_tokenizer(*more_special_tokens: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=331, special_tokens=[END, *more_special_tokens], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([STORY], trainer)
    return tokenizer


def sentencepiece_tokenizer() -> Tokenizer:
    """As Llama 2's: ▁ for a space, bytes for unknown characters, and a start token before every text."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(
        [STORY], trainers.BpeTrainer(vocab_size=331, special_tokens=reserved, show_progress=False)
    )
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    tokenizer = Tokenizer(models.BPE(trained.get_vocab(), merges, byte_fallback=True))
    tokenizer.add_special_tokens(reserved[:2])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def randomise(model: Any) -> Any:
    """Biases and gains are random too, or leaving one out would go unnoticed."""
    for name, values in model.named_parameters():
        values.normal_(1.0 if (".ln_" in name or "norm" in name) and name.endswith("weight") else 0.0, 0.25)
    return model.eval()


def random_model(seed: int, **options: Any) -> Any:
    torch.manual_seed(seed)
    return randomise(GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, n_positions=128, **options)))


def end_tokens(model: Any) -> list[int]:
    """Those of both configurations end an output in nextok."""
    given = [model.config.get_text_config().eos_token_id, model.generation_config.eos_token_id]
    return [token for ids in given if ids is not None for token in (ids if isinstance(ids, list) else [ids])]


def search(model: Any, tokens: list[int], ours: Json, theirs: Json, ends: list[int]) -> Json:
    all_ends = [*end_tokens(model), *ends]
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
    logits = model(torch.tensor([tokens[:-1] or tokens])).logits[0]
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # As when it generates, a token is predicted with the frequencies for the length of the text before it.
        short = rope["original_max_position_embeddings"]
        logits = torch.cat([model(torch.tensor([tokens[:short]])).logits[0], logits[short:]])
    rows = logits.double().log_softmax(-1)
    return [rows[at - 1, tokens[at]].item() for at in range(first, len(tokens))]


def perplexity(model: Any, tokens: list[int], stride: int) -> Json:
    scores: list[float] = []
    reached = 0
    for start in range(0, len(tokens), stride):
        window = tokens[start : start + model.config.get_text_config().max_position_embeddings]
        scores += logprobs(model, window, max(1, reached - start))
        reached = start + len(window)
    return {"stride": stride, "tokens": len(scores), "perplexity": math.exp(-sum(scores) / len(scores))}


def answers(model: Any, tokenizer: Tokenizer, with_logits: bool) -> Json:
    cases = []
    for prompt in PROMPTS:
        tokens = tokenizer.encode(prompt).ids or [model.config.get_text_config().bos_token_id]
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


def record_saved(name: str, source: str, is_tiny: bool) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    # For some families AutoTokenizer replaces parts of tokenizer.json with the family's own.
    tokenizer = (PreTrainedTokenizerFast if is_tiny else AutoTokenizer).from_pretrained(source)
    content = answers(model, tokenizer.backend_tokenizer, with_logits=is_tiny)
    if tokenizer.chat_template:
        encode = tokenizer.apply_chat_template
        content["chats"] = [
            {"messages": chat, "tokens": encode(chat, add_generation_prompt=True)["input_ids"]}
            for chat in CONVERSATIONS
        ]
    record(name, content)


def make_llama(name: str, family: str, tokenizer: Tokenizer, template: str, **options: Any) -> None:
    """They are stored as bf16, in shards."""
    torch.manual_seed(len(name))
    sizes = {"hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "num_attention_heads": 4}
    usual = sizes | {"vocab_size": 331, "max_position_embeddings": 128, "bos_token_id": 1, "eos_token_id": 0}
    model = randomise(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **usual | options)))
    model.to(torch.bfloat16).save_pretrained(FIXTURES / name, max_shard_size="45KB")
    tokenizer.save(str(FIXTURES / name / "tokenizer.json"), pretty=False)
    config = {"bos_token": tokenizer.id_to_token(1), "eos_token": tokenizer.id_to_token(0)}
    if template == PLAIN_TEMPLATE:
        config["chat_template"] = template
    else:
        (FIXTURES / name / "chat_template.jinja").write_text(template)
    (FIXTURES / name / "tokenizer_config.json").write_text(json.dumps(config) + "\n")
    record_saved(name, str(FIXTURES / name), is_tiny=True)


def make_llamas() -> None:
    byte_level = train_tokenizer("<|im_start|>", "<|im_end|>")
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    make_llama(
        "tiny-llama",
        "llama",
        sentencepiece_tokenizer(),
        BRACKET_TEMPLATE,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        rope_parameters=llama3 | {"rope_theta": 100.0, "original_max_position_embeddings": 32},
    )
    make_llama(
        "odd-llama",
        "llama",
        byte_level,
        PLAIN_TEMPLATE,
        head_dim=6,
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu",
        rms_norm_eps=0.01,
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0},
    )
    make_llama("tiny-qwen2", "qwen2", byte_level, PLAIN_TEMPLATE, num_key_value_heads=1)
    make_llama("tiny-qwen3", "qwen3", byte_level, PYTHONIC_TEMPLATE, num_key_value_heads=2, head_dim=40)


def make_gpt2s() -> None:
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


def make_others(*names: str) -> None:
    byte_level, sentencepiece = train_tokenizer("<|im_start|>"), sentencepiece_tokenizer()
    for name in names or family_fixtures.CHECKPOINTS:
        tokenizer = sentencepiece if name.split("-")[1].startswith(("gemma", "mistral", "phi")) else byte_level
        family_fixtures.save(name, FIXTURES / name)
        tokenizer.save(str(FIXTURES / name / "tokenizer.json"), pretty=False)
        tokens = {"bos_token": tokenizer.id_to_token(1), "eos_token": tokenizer.id_to_token(0)}
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **tokens}
        (FIXTURES / name / "tokenizer_config.json").write_text(json.dumps(config) + "\n")
        record_saved(name, str(FIXTURES / name), is_tiny=True)


def make_published(folder: str) -> None:
    record(
        "published", {path.parent.name: family_fixtures.facts(path) for path in sorted(Path(folder).glob("*/config*"))}
    )


def make_variants() -> None:
    variant_fixtures.save_pytorch_files()
    record("variants", variant_fixtures.all_answers())


def main(family: str, *arguments: str) -> None:
    torch.set_grad_enabled(False)
    if family == "published":
        return make_published(*arguments)
    if family == "others" and arguments:
        return make_others(*arguments)
    {"gpt2": make_gpt2s, "llama": make_llamas, "others": make_others, "variants": make_variants}[family]()
    for name, repository in REAL_MODELS.get(family, {}).items():
        record_saved(name, repository, is_tiny=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
