"""Saves the tiny checkpoints again in the ways that people do, and records what transformers makes of each.

A variant is a fixture and a set of edits, which tests/behaviour/support/variant.rs applies in the same way. An edit is
null to remove a file, a text to write it, or an object: its members are set, and a name that starts with / is a JSON
pointer. The member "copy" names a file of another fixture to start from.
"""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AddedToken, AutoModelForCausalLM, AutoTokenizer

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
Json = dict[str, Any]
Variant = tuple[str, str, Json]

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXTS = [
    "cat",
    "<s>The keeper<sep>a letter</s>",
    " the <sep> lamp\n<pad>keeper, the<boi> <|endoftext|> It",
    "cafe\u0301 (the 123  4 <extra> <unk> shopkeepers<|im_end|>\n\nThe",
]
NAMES = ["bos", "eos", "unk", "sep", "pad", "cls", "mask", "boi"]
NAMES_TEMPLATE = "".join(f"{{{{ {name}_token }}}} |" for name in NAMES) + " {{ messages[0].content }}"
IN_PARTS: Json = {
    "tokenizer.json": None,
    "vocab.json": {"copy": "odd-gpt2/vocab.json"},
    "merges.txt": {"copy": "odd-gpt2/merges.txt"},
}
THREE = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "<sep>"}
OLD_SPACES = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
OLD_LLAMA = {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": OLD_SPACES}}


def flagged(content: str, **flags: bool) -> Json:
    return {"content": content, "lstrip": False, "rstrip": False, "single_word": False, "normalized": False} | flags


def listed(*tokens: Json) -> Json:
    return {"added_tokens_decoder": {str(331 + index): token for index, token in enumerate(tokens)}}


# Fixtures of the later families, and the classes that each is tried with.
FAMILY_CLASSES: list[tuple[list[str], list[str | None]]] = [
    (["tiny-gpt-neox", "tiny-opt", "tiny-gpt-neo", "tiny-starcoder"], [None, "GPT2Tokenizer"]),
    (["tiny-smollm3", "tiny-granite", "tiny-granite4", "tiny-olmo2"], ["GPT2Tokenizer"]),
    (["tiny-gemma3", "multimodal-gemma3", "tiny-gemma4"], [None, "GemmaTokenizer"]),
]
TOKENIZERS: list[Variant] = [
    *((f"{name} as it is", name, {}) for name in ["tiny-gpt2", "odd-gpt2", "tiny-llama", "tiny-qwen2", "tiny-qwen3"]),
    ("named only in the map", "tiny-gpt2", {MAP: THREE}),
    ("named only in the map, beside vocab.json", "odd-gpt2", {MAP: THREE, ADDED: {"<sep>": 331, "keeper": 332}}),
    ("the map is not read beside a list", "tiny-gpt2", {MAP: THREE, CONFIG: listed()}),
    ("flags in the map", "tiny-llama", {MAP: {"sep_token": flagged("<sep>", lstrip=True, rstrip=True)}}),
    ("only in the list", "tiny-gpt2", {CONFIG: listed(flagged("<sep>", special=True))}),
    (
        "flags in the list",
        "odd-gpt2",
        {CONFIG: listed(flagged("<sep>", rstrip=True), flagged("keeper", single_word=True))},
    ),
    ("a gap in the list", "tiny-llama", {CONFIG: {"added_tokens_decoder": {"400": flagged("<sep>")}}}),
    ("only in added_tokens.json", "odd-llama", {ADDED: {"<sep>": 331}}),
    ("names of its own", "tiny-llama", {CONFIG: {"extra_special_tokens": {"boi_token": "<boi>"}}}),
    (
        "an own name in both files",
        "odd-llama",
        {CONFIG: {"boi_token": flagged("<boi>") | {"__type": "AddedToken"}}, MAP: {"boi_token": "<sep>"}},
    ),
    ("without names", "tiny-qwen2", {CONFIG: {"additional_special_tokens": ["<extra>"], "eos_token": None}}),
    ("a space by the config", "tiny-gpt2", {CONFIG: {"add_prefix_space": True}}),
    ("a space by the config, for Qwen", "tiny-qwen3", {CONFIG: {"add_prefix_space": True}}),
    ("a space only by tokenizer.json", "tiny-gpt2", {"tokenizer.json": {"/pre_tokenizer/add_prefix_space": True}}),
    ("dropout", "tiny-gpt2", {"tokenizer.json": {"/model/dropout": 0.5}}),
    ("a null decoder", "tiny-gpt2", {"tokenizer.json": {"decoder": None}}),
    ("Infinity", "tiny-gpt2", {CONFIG: '{"model_max_length": Infinity, "sep_token": "<sep>", "a": ["\\"NaN", NaN]}'}),
    ("Qwen3.5's class", "tiny-qwen35", {CONFIG: {"tokenizer_class": "Qwen3_5Tokenizer"}}),
    ("Qwen3.5's class, whichever is declared", "multimodal-qwen35", {CONFIG: {"tokenizer_class": "Qwen2Tokenizer"}}),
    ("Qwen2 in parts", "tiny-qwen2", IN_PARTS),
    ("Llama in GPT-2's parts", "odd-llama", IN_PARTS | {CONFIG: {"tokenizer_class": "GPT2TokenizerFast"}}),
    ("both ends added", "odd-gpt2", {CONFIG: {"add_bos_token": True, "add_eos_token": True}}),
    ("ends are not added beside tokenizer.json", "tiny-gpt2", {CONFIG: {"add_bos_token": True, "add_eos_token": True}}),
    ("special tokens are split", "tiny-gpt2", {CONFIG: {"split_special_tokens": True}}),
    ("spaces by the normalizer", "tiny-llama", {"tokenizer.json": OLD_LLAMA}),
    ("Llama's class", "tiny-llama", {"tokenizer.json": OLD_LLAMA, CONFIG: {"tokenizer_class": "LlamaTokenizer"}}),
    ("Llama's class, from config.json", "tiny-llama", {"config.json": {"tokenizer_class": "LlamaTokenizer"}}),
    *(
        (f"{name}'s class{how}", fixture, {CONFIG: {"tokenizer_class": f"{name}Tokenizer", "add_prefix_space": True}})
        for name in ["GPTNeoX", "CodeGen"]
        for how, fixture in [("", "odd-llama"), (" in parts", "odd-gpt2")]
    ),
    (
        "Code Llama's class",
        "tiny-llama",
        {"tokenizer.json": OLD_LLAMA, CONFIG: '{"tokenizer_class": "CodeLlamaTokenizer"}'},
    ),
    ("names under the newer key", "tiny-gpt2", {CONFIG: {"model_specific_special_tokens": {"boi_token": "<boi>"}}}),
    ("Llama's class on bytes", "odd-llama", {CONFIG: {"tokenizer_class": "LlamaTokenizerFast"}}),
    *(
        (f"{fixture} with the class {name}", fixture, {CONFIG: {"tokenizer_class": name, "add_prefix_space": True}})
        for fixtures, names in FAMILY_CLASSES
        for fixture in fixtures
        for name in names
    ),
    *(
        (
            f"{name} with Llama's class",
            name,
            {"tokenizer.json": OLD_LLAMA, CONFIG: {"tokenizer_class": "LlamaTokenizer"}},
        )
        for name in ["tiny-mistral", "tiny-phi3"]
    ),
]

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
SLIDING = {"use_sliding_window": True, "layer_types": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 100.0}
SU = {"type": "su", "short_factor": [1.1, 1.4], "long_factor": [2.0, 5.0]}
OLDER_GEMMA3 = {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2, "rope_local_base_freq": 20}
CONFIGS: list[tuple[str, Json]] = [
    ("odd-llama", {"rope_scaling": {}}),
    ("odd-llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    ("odd-llama", {"rope_theta": 500.0}),
    ("odd-llama", {"rope_parameters": {}, "rope_theta": 500.0}),
    ("odd-llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 50.0}}),
    ("odd-llama", {"rope_parameters": {"rope_type": "yarn", "factor": 1.0, "rope_theta": 50.0}}),
    ("tiny-llama", {"rope_parameters": LLAMA3}),
    ("tiny-llama", {"original_max_position_embeddings": 16}),
    ("tiny-llama", {"use_sliding_window": True, "rope_interleaved": True, "pretraining_tp": 2, "is_causal": True}),
    ("tiny-llama", {"hidden_act": "gelu_python", "architectures": ["OptimizedModule"], "sliding_window": 128}),
    ("tiny-qwen2", {"architectures": ["FSDPQwen2ForCausalLM"], "partial_rotary_factor": 0.5}),
    ("tiny-qwen2", {"auto_map": {"AutoModelForCausalLM": "modeling_qwen.Qwen2ForCausalLM"}}),
    ("tiny-qwen2", {"use_sliding_window": True, "sliding_window": 4, "attention_bias": False, "mlp_bias": True}),
    ("tiny-qwen2", SLIDING | {"sliding_window": 4, "max_window_layers": 2}),
    ("tiny-qwen3", SLIDING | {"sliding_window": 128, "max_window_layers": 0}),
    ("tiny-qwen3", {"sliding_window": 4, "max_window_layers": 0, "layer_types": None}),
    ("tiny-gpt2", {"activation_function": "gelu_fast", "reorder_and_upcast_attn": True, "pruned_heads": {}}),
    ("tiny-gpt2", {"add_cross_attention": True, "auto_map": {"AutoModel": "a.B"}}),
    ("tiny-qwen2", SLIDING | {"sliding_window": 4, "max_window_layers": 1}),
    ("tiny-qwen3", SLIDING | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
    ("tiny-qwen3", {"rope_scaling": YARN}),
    ("tiny-qwen3", {"rope_scaling": YARN | {"truncate": False, "beta_fast": 3, "beta_slow": 0.1, "factor": None}}),
    ("tiny-qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("tiny-llama", {"rope_scaling": YARN | {"attention_factor": 0.8, "factor": 1.0}}),
    ("tiny-gpt-neox", {"rope_parameters": None, "rotary_pct": 1.0, "rotary_emb_base": 50, "rope_theta": 9}),
    ("tiny-gpt-neox", {"rope_parameters": None, "use_parallel_residual": False, "attention_bias": False}),
    ("tiny-gpt-neox", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rotary_pct": 0.4}),
    ("tiny-opt", {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"}),
    ("tiny-opt", {"_remove_final_layer_norm": True}),
    ("tiny-gpt-neo", {"attention_types": [[["local"], 2]], "attention_layers": ["local", "global"]}),
    ("tiny-mistral", {"sliding_window": None}),
    ("tiny-mistral", {"sliding_window": 1}),
    ("tiny-mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("tiny-phi3", {"rope_scaling": SU, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 64}),
    ("tiny-phi3", {"rope_parameters": None, "partial_rotary_factor": 1.0, "sliding_window": None}),
    ("tiny-smollm3", SLIDING | {"sliding_window": 5, "no_rope_layers": None, "no_rope_layer_interval": 3}),
    ("tiny-granite4", {"position_embedding_type": "nope"}),
    ("tiny-gemma3", OLDER_GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 90}),
    ("tiny-gemma3", OLDER_GEMMA3 | {"attn_logit_softcapping": 1.0, "hidden_act": "relu", "sliding_window": 128}),
    (
        "tiny-gemma3",
        {"rope_parameters": {"full_attention": {"type": "linear", "factor": 3.0}, "sliding_attention": {}}},
    ),
    ("tiny-gemma4", {"per_layer_config": {"02": {"head_dim": 16}, "04": {"head_dim": 16}}}),
    ("multimodal-gemma3", {"/text_config/final_logit_softcapping": 2.0}),
    ("tiny-gemma4", {"/layer_types/4": "sliding_attention", "/per_layer_config/2": {"head_dim": 16}}),
    # With a longer context, the prompt is longer too, and crosses several segments of attention.
    ("tiny-gemma3", {"max_position_embeddings": 1024, "sliding_window": 300}),
    ("tiny-gemma4", {"max_position_embeddings": 1024, "sliding_window": 70}),
]
CONFIG_PROMPT = [(7 * index * index + index) % 331 for index in range(700)]

MESSAGES = [{"role": "user", "content": " é a,b,c  d\r\ne\x0c😀 ", "reasoning": "hm", "n": [1.5e-7, 1e16, 2.0, None]}]
EXPRESSIONS = r"""
m|tojson
m|tojson(ensure_ascii=false)
m|tojson(ensure_ascii=true, sort_keys=true)
m|tojson(false, 2)
[[], {}, {1: true}]|tojson(indent='\t', separators=(';', '='))
m.n|tojson(indent=0)
m.n[2:] ~ m.n[2] ~ {'a': (1, "it's")} ~ true ~ none
m.reasoning_content ~ m.thinking
c.rsplit(',', 1)
c.rsplit(sep=',', maxsplit=-1)
c.rsplit(none, 1) ~ c.rsplit() ~ c.split(none, 2) ~ c.split(maxsplit=0)
c.split(',', maxsplit=1) ~ ''.split(',') ~ ''.split()
c.partition(',') ~ c.rpartition(',') ~ c.partition('x') ~ c.rpartition('x')
[c.index('a'), c.rindex(','), c.find(',', 5), c.find(',', -3), c.rfind(',', 0, 6), c.find('x')]
c.removeprefix(' é').removesuffix('x')
'a'.ljust(3, '.') ~ 'a'.rjust(3) ~ 'a'.center(4, '.') ~ 'ab'.center(5, '.') ~ '-7'.zfill(4)
c.splitlines() ~ c.splitlines(true)
"tool_response it's".title() ~ "tool_response it's"|title ~ 'aB'.capitalize()
['a', 'b'].index('b') ~ m.copy().role
'%s: %d' % (m.role, 3)
'%s!' % m.role|upper ~ '?'
'%(role)s %%' % m
'%5.2f|%-3s|%03x' % (1.005, 'a', 12)
'%s' % [1, 2] + '%s' % -1
'a' + '%s' % ('%d' % (7 % 4)) if 9 % 2 == 1 else 'b'
[2 * 7 % 4, -7 % 4, 7 % -4, 7 % 4 * 2, 2 ** 5 % 7, 40 % 2 ** 4, 17 % 10 % 4, 7.5 % 2, m.n|length % 3 != 0]
'{} {a}'.format(1, a=2) ~ '%s'|format(1)
c|trim|replace(',', '-', 1)|indent(2) ~ 'a\n\nb\n'|indent('>', first=true, blank=true)
'a b'|center(7) ~ 'a b c'|wordcount
[7 // 2, 7 / 2, '3'|int + 1, 2.5|round, 'a' * 2, 'b' in c, m.x is defined, m.x|default('d'), c[::-1][:3], c|length]
"\U0001F600 \\U0001F600 \u00e9 a\/b \"\n"
m.items()|map('first')|join(',') ~ m.keys()|list ~ m|dictsort|first
messages|selectattr('role', 'equalto', 'user')|map(attribute='role')|list
[m is mapping, c is string, c is sequence, m is sequence, m.x is sequence, 1 is sequence, m.n is iterable, none is iterable, 1 is number, m.x is iterable]
"""
TEMPLATES = [
    *(
        f"{{% set m = messages[0] %}}{{% set c = m.content %}}{{{{ {line} }}}}"
        for line in EXPRESSIONS.split("\n")[1:-1]
    ),
    "{% for i in range(9) if i % 3 == 1 %}{{ loop.index0 % 2}}{% endfor %} 5 % 2 {# 1 % 2 #}{{ '%' }}",
    "{% set comma = joiner() %}{% for i in [1, 2] %}{{ comma() }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% raw %}{{ a % b }}{% endraw %}\n  {%+  generation  %}{{ '{% generation %}' }}{%- endgeneration -%}\r b\n",
    "{% macro f(a, b=5 % 3) %}{{ '%s%s' % (a, b) }}{% endmacro %}{{ f(1) }}{% set x = '%d' % 2 -%} {{ x }}",
]


def apply(edit: Json, path: Path) -> None:
    members = dict(edit)
    if "copy" in members:
        shutil.copy(FIXTURES / members.pop("copy"), path)
        return
    content = json.loads(path.read_text()) if path.exists() else {}
    for name, value in members.items():
        *parents, last = name[1:].split("/") if name.startswith("/") else [name]
        target = content
        for parent in parents:
            target = target[parent]
        target[int(last) if isinstance(target, list) else last] = value
    path.write_text(json.dumps(content))


@contextmanager
def edited(fixture: str, edits: Json) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(FIXTURES / fixture, Path(scratch) / fixture))
        for name, edit in edits.items():
            if edit is None:
                (folder / name).unlink(missing_ok=True)
            elif isinstance(edit, str):
                (folder / name).write_text(edit)
            else:
                apply(edit, folder / name)
        yield folder


def saved_by_transformers(fixture: str) -> Variant:
    """Tokens are added as a fine-tuning script adds them, and the edits are what save_pretrained then writes."""
    with edited(fixture, {}) as folder:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_special_tokens({"sep_token": AddedToken("<sep>", rstrip=True), "pad_token": "<pad>"})
        tokenizer.add_tokens(["keeper", AddedToken("<extra>", lstrip=True)])
        tokenizer.save_pretrained(folder)
        pipeline = json.loads((folder / "tokenizer.json").read_text())
        del pipeline["model"]
        return (f"{fixture} saved again", fixture, {"tokenizer.json": pipeline, CONFIG: (folder / CONFIG).read_text()})


def random_layout(seed: int) -> Variant:
    """Any of the files may name or list a token, with any flags, and they need not agree."""
    draw = random.Random(seed)
    words = ["<s>", "</s>", "<sep>", "<pad>", "<boi>", "<extra>", "<|endoftext|>", "keeper", " the"]

    def some(items: list[Any], share: float) -> list[Any]:
        return [item for item in draw.sample(items, len(items)) if draw.random() < share]

    def token(word: str, *more: str) -> Json:
        return flagged(word) | dict.fromkeys(some(["lstrip", "rstrip", "single_word", "normalized", *more], 0.3), True)

    def names(tag: Json) -> Json:
        spell = [lambda word: word, lambda word: token(word) | tag]
        named = {f"{name}_token": draw.choice(spell)(draw.choice(words)) for name in some(NAMES, 0.25)}
        lists = some(["additional_special_tokens", "extra_special_tokens"], 0.25)
        return named | {name: some(words, 0.2) for name in lists}

    fixture = draw.choice(["tiny-gpt2", "odd-gpt2", "tiny-llama", "odd-llama", "tiny-qwen2", "tiny-qwen3"])
    switches = some(["add_prefix_space", "add_bos_token", "add_eos_token", "legacy"], 0.3)
    config = names({"__type": "AddedToken"}) | {switch: draw.random() < 0.7 for switch in switches}
    own = ["LlamaTokenizer"] if fixture == "tiny-llama" else ["GPT2Tokenizer", "Qwen2TokenizerFast"]
    if draw.random() < 0.6:
        config["tokenizer_class"] = draw.choice(own + ([] if fixture == "odd-gpt2" else ["PreTrainedTokenizerFast"]))
    if draw.random() < 0.4:
        config |= listed(*(token(word, "special") for word in some(words, 0.4)))
    added = {word: 331 + index for index, word in enumerate(some(words, 0.3))}
    return (f"random layout {seed}", fixture, {CONFIG: config} | dict(some([(MAP, names({})), (ADDED, added)], 0.6)))


def tokenizer_answers(name: str, fixture: str, edits: Json) -> Json:
    with edited(fixture, edits | {"chat_template.jinja": NAMES_TEMPLATE}) as folder:
        tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = [tokenizer.encode(text) for text in TEXTS]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)["input_ids"]
    return {
        "name": name,
        "fixture": fixture,
        "edits": edits,
        "tokens": tokens,
        "chat": chat,
        "decoded": tokenizer.decode(tokens[2]),
    }


def config_answers(fixture: str, members: Json) -> Json:
    edits = {"config.json": members}
    with edited(fixture, edits) as folder:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    prompt = CONFIG_PROMPT if "max_position_embeddings" in members else CONFIG_PROMPT[:40]
    # In two steps, since some options act only on the cache. Its window of one token would keep them all.
    first = len(prompt) - 1 if members.get("sliding_window") != 1 else 0
    cache = model(torch.tensor([prompt[:first]])).cache if first else None
    logits = model(torch.tensor([prompt[first:]]), cache=cache).logits[0, -1, :12]
    return {
        "name": json.dumps(members),
        "fixture": fixture,
        "edits": edits,
        "prompt_tokens": len(prompt),
        "logits": [round(x, 5) for x in logits.tolist()],
    }


def save_pytorch_files() -> None:
    """odd-gpt2's weights as nn.Parameters under torch.compile's names, some transposed and some sharing a storage."""
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "odd-gpt2")
    weights = {f"_orig_mod.{name}": parameter for name, parameter in model.named_parameters()}
    gain, bias = (f"_orig_mod.transformer.ln_f.{part}" for part in ("weight", "bias"))
    weights[gain], weights[bias] = torch.stack([weights[gain], weights[bias]], dim=1).unbind(1)
    head = "_orig_mod.lm_head.weight"
    weights[head] = torch.nn.Parameter(weights[head].T.contiguous().T)
    weights["_orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 2, 2, dtype=torch.bool)
    torch.save(weights, FIXTURES / "parameters.bin")


def all_answers(random_layouts: int = 40) -> Json:
    saved = [saved_by_transformers(fixture) for fixture in ["tiny-gpt2", "tiny-llama", "tiny-qwen2"]]
    variants = [*TOKENIZERS, *saved, *map(random_layout, range(random_layouts))]
    render = AutoTokenizer.from_pretrained(FIXTURES / "tiny-qwen2").apply_chat_template
    return {
        "texts": TEXTS,
        "names_template": NAMES_TEMPLATE,
        "tokenizers": [tokenizer_answers(*variant) for variant in variants],
        "config_prompt": CONFIG_PROMPT,
        "configs": [config_answers(*variant) for variant in CONFIGS],
        "messages": MESSAGES,
        "templates": [(source, render(MESSAGES, chat_template=source, tokenize=False)) for source in TEMPLATES],
    }
