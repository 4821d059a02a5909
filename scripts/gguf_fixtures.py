"""Makes the GGUF files in tests/fixtures/gguf with llama.cpp's own converter and quantizer, and records their answers.

usage: gguf_fixtures.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE

It needs torch, transformers and sentencepiece. The answers for the quantized files are those of transformers, on the
weights as the gguf package widens them.
"""

import hashlib
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from make_fixtures import FIXTURES, STORY, Json, perplexity, record
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

GGUF = FIXTURES / "gguf"
TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
GPT2_MATRICES = [
    f"blk.{layer}.{name}" for layer in range(3) for name in ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
]
# The matrices that share a product differ in type.
LLAMA_TYPES = {"attn_q": "Q4_K", "attn_k": "Q5_0", "attn_v": "Q8_0", "ffn_gate": "IQ4_XS", "ffn_up": "Q6_K"}
LATER_FAMILIES = [
    *(f"tiny-{name}" for name in ["gpt-neox", "starcoder", "mistral", "phi3", "smollm3", "granite", "granite4"]),
    *["tiny-olmo2", "tiny-gemma3", "tiny-gemma4", "multimodal-gemma4"],
    *["tiny-lfm2", "tiny-lfm3"],
]


def convert(folder: Path, name: Path, pre_tokenizer: str, *options: str) -> None:
    """The converter knows a pre-tokenizer by the tokens of a real vocabulary, so it is told ours."""
    text_model = importlib.import_module("conversion.base").TextModel
    text_model.get_vocab_base_pre = lambda *_: pre_tokenizer
    sys.argv = ["convert", str(folder), "--outfile", str(name), "--model-name", name.stem, *options]
    importlib.import_module("convert_hf_to_gguf").main()


def amended_copy(name: str, scratch: Path, **config: Any) -> Path:
    folder = Path(shutil.copytree(FIXTURES / name, scratch / name))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def convert_tiny_models(scratch: Path) -> None:
    convert(amended_copy("tiny-gpt2", scratch, n_ctx=128), GGUF / "tiny-gpt2.gguf", "gpt-2", "--outtype", "f32")
    convert(FIXTURES / "tiny-llama", GGUF / "tiny-llama.gguf", "default", "--outtype", "bf16")
    with_defaults = amended_copy("tiny-qwen2", scratch)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    (with_defaults / "generation_config.json").write_text(json.dumps(sampling))
    convert(with_defaults, GGUF / "tiny-qwen2.gguf", "qwen2", "--outtype", "f16")
    in_parts = ["--split-max-tensors", "14"]
    convert(FIXTURES / "tiny-qwen3", GGUF / "tiny-qwen3.gguf", "gpt-2", "--outtype", "bf16", *in_parts)
    # GGUF has no word for this model's activation.
    with_biases = amended_copy("odd-llama", scratch, hidden_act="silu")
    convert(with_biases, GGUF / "odd-llama.gguf", "gpt-2", "--outtype", "bf16")


def convert_later_families() -> None:
    # These two converters want SentencePiece's own file, and the tiny tokenizers have only tokenizer.json.
    for module, name in [("phi", "Phi3MiniModel"), ("gemma", "Gemma3Model")]:
        converter = getattr(importlib.import_module(f"conversion.{module}"), name)
        converter.set_vocab = converter._set_vocab_llama_hf
    # This one still asks for an option that transformers now keeps among rope_parameters.
    gpt_neox = importlib.import_module("conversion.gptneox").GPTNeoXModel
    write_options = gpt_neox.set_gguf_parameters

    def with_older_option(self: Any) -> None:
        self.hparams["rotary_pct"] = self.rope_parameters["partial_rotary_factor"]
        write_options(self)

    gpt_neox.set_gguf_parameters = with_older_option
    # And this one knows a layer that attends only by the name that Granite's own config.json has for it.
    granite4 = importlib.import_module("conversion.granite").GraniteHybridModel
    granite4.get_attn_layers = lambda self: list(range(self.block_count))
    for name in LATER_FAMILIES:
        convert(FIXTURES / name, GGUF / f"{name}.gguf", "gpt-2", "--outtype", "bf16")


def convert_qwen35(scratch: Path) -> None:
    """The published checkpoints have one more layer, which guesses a further token. transformers saves none."""
    folder = amended_copy("multimodal-qwen35", scratch, mtp_num_hidden_layers=1)
    weights, last = load_file(folder / "model.safetensors"), "model.language_model.layers.1."
    guessing = {name.replace(last, "mtp.layers.0."): x.clone() for name, x in weights.items() if last in name}
    norms = {f"mtp.{name}.weight": torch.ones(24) for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]}
    save_file(weights | guessing | norms | {"mtp.fc.weight": torch.ones(24, 48)}, folder / "model.safetensors")
    convert(folder, GGUF / "multimodal-qwen35.gguf", "gpt-2", "--outtype", "bf16")
    # Earlier converters did not join the projections of DeltaNet. This file comes last, since --no-mtp stays in force.
    importlib.import_module("conversion.qwen").Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    convert(FIXTURES / "tiny-qwen35", GGUF / "tiny-qwen35.gguf", "gpt-2", "--outtype", "bf16", "--no-mtp")


def widen_into(model: Any, path: Path) -> Json:
    """Gives the model the file's weights. Returns each quantized tensor's type, and the SHA-256 of its f32 values."""
    gguf = importlib.import_module("gguf")
    family = model.config.model_type
    architecture = gguf.MODEL_ARCH.GPT2 if family == "gpt2" else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    digests = {}
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name.removeprefix("transformer."), try_suffixes=(".weight", ".bias"))]
        # Adding zero turns a negative zero into the usual one.
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type)) + 0.0
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).swapaxes(1, 2).flatten(0, 2)
        if tensor.tensor_type.name in TYPES:
            digest = hashlib.sha256(values.numpy().tobytes()).hexdigest()
            digests[name] = {"type": tensor.tensor_type.name, "shape": list(parameter.shape), "sha256": digest}
        parameter.copy_(values.T if ".c_" in name and values.ndim == 2 else values)
    return digests


def make_quantized(family: str, types: Json, quantize: str, scratch: Path, **sizes: Any) -> None:
    torch.manual_seed(1)
    config = AutoConfig.for_model(family, vocab_size=331, bos_token_id=0, eos_token_id=0, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, values in model.named_parameters():
        values.normal_(1.0 if values.ndim == 1 and name.endswith("weight") else 0.0, 0.08)
    folder, path = scratch / family, GGUF / f"quantized-{family}.gguf"
    model.save_pretrained(folder)
    shutil.copy(FIXTURES / "tiny-gpt2" / "tokenizer.json", folder)
    convert(folder, scratch / path.name, "gpt-2", "--outtype", "f32")
    overrides = [part for name, kind in types.items() for part in ("--tensor-type", f"{name}={kind}")]
    subprocess.run([quantize, *overrides, scratch / path.name, path, "Q4_K_M"], check=True, capture_output=True)

    tensors = widen_into(model, path)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(STORY).ids
    logits = [round(logit, 5) for logit in model(torch.tensor([tokens[:20]])).logits[0, -1].tolist()]
    scored = perplexity(model, tokens, 16)
    whole_text = {"tokens_scored": scored["tokens"], "perplexity": scored["perplexity"]}
    record(path.stem, {"tensors": tensors, "tokens": tokens[:20], "logits": logits, "text": STORY, **whole_text})


def main(llama_cpp: str, quantize: str) -> None:
    torch.set_grad_enabled(False)
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    GGUF.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        convert_tiny_models(scratch)
        convert_later_families()
        convert_qwen35(scratch)
        gpt2 = {"n_embd": 256, "n_inner": 256, "n_head": 4, "n_layer": 3, "n_positions": 32, "n_ctx": 32}
        make_quantized("gpt2", dict(zip(GPT2_MATRICES, TYPES[::-1], strict=True)), quantize, scratch, **gpt2)
        llama = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1, "max_position_embeddings": 32}
        make_quantized("llama", LLAMA_TYPES, quantize, scratch, num_attention_heads=8, num_key_value_heads=1, **llama)


if __name__ == "__main__":
    main(*sys.argv[1:])
