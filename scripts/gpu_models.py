"""Checkpoints with seeded random weights, for gpu-check. Making them needs no Python packages."""

import json
import math
import random
import string
from array import array
from pathlib import Path
from typing import Any

CONTEXT, WIDTH = 1024, 768
QWEN3 = {
    "model_type": "qwen3",
    "max_position_embeddings": CONTEXT,
    "hidden_size": 576,  # Not a multiple of 512, to which CUDA pads quantized rows.
    "intermediate_size": 1536,
    "num_hidden_layers": 2,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}
GEMMA4 = QWEN3 | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 50,
    "global_head_dim": 128,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 30.0,
}
QWEN35 = QWEN3 | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rms_norm_eps": 1e-3,
}
QWEN3_0_6B = QWEN3 | {
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}

Json = dict[str, Any]
Weights = dict[str, tuple[list[int], "array[float]"]]


def noise(source: random.Random, count: int) -> "array[float]":
    """Magnitudes from 1/32 to 1/8 with random signs, made from bytes because a loop over floats would take minutes."""
    raw = bytearray()
    while len(raw) < 4 * count:
        # One call can draw only 256 MiB.
        raw += source.randbytes(min(4 * count - len(raw), 64 << 20))
    raw[3::4] = raw[3::4].translate(bytes([0x3D, 0xBD] * 128))
    return array("f", raw)


def gpt2(folder: Path, vocabulary: int, layers: int) -> Path:
    """It has what is hard for 16-bit arithmetic in the real one: an activation of 3,000 and logits near -100."""
    source, tensors = random.Random(1), {}

    def add(name: str, rows: int, columns: int) -> None:
        tensors[f"{name}.weight"] = ([rows, columns], noise(source, rows * columns))
        if name.startswith("h."):
            tensors[f"{name}.bias"] = ([columns], noise(source, columns))

    def add_norm(name: str, gain: float) -> None:
        tensors[f"{name}.weight"] = ([WIDTH], array("f", (gain + offset for offset in noise(source, WIDTH))))
        tensors[f"{name}.bias"] = ([WIDTH], noise(source, WIDTH))

    add("wte", vocabulary, WIDTH)
    add("wpe", CONTEXT, WIDTH)
    for layer in range(layers):
        add_norm(f"h.{layer}.ln_1", 0.5)
        add(f"h.{layer}.attn.c_attn", WIDTH, 3 * WIDTH)
        add(f"h.{layer}.attn.c_proj", WIDTH, WIDTH)
        add_norm(f"h.{layer}.ln_2", 0.5)
        add(f"h.{layer}.mlp.c_fc", WIDTH, 4 * WIDTH)
        add(f"h.{layer}.mlp.c_proj", 4 * WIDTH, WIDTH)
    add_norm("ln_f", 1.25)

    # One neuron fires only at the first position, and writes thousands into one channel.
    tensors["wpe.weight"][1][138] = 1000
    tensors["h.2.mlp.c_fc.weight"][1][138 * 4 * WIDTH] = 5
    tensors["h.2.mlp.c_fc.bias"][1][0] = -10
    tensors["h.2.mlp.c_proj.weight"][1][447] = 50
    # All tokens share a component, which the last norm magnifies.
    tensors["wte.weight"][1][496::WIDTH] = array("f", (offset / 10 - 0.5 for offset in noise(source, vocabulary)))
    tensors["ln_f.bias"][1][496] = 200
    config = {"model_type": "gpt2", "vocab_size": vocabulary, "n_layer": layers}
    return write_checkpoint(folder, config, tensors)


def qwen3(folder: Path, config: Json, dtype: str = "F32") -> Path:
    """It has what only the Llama family uses. Its layers are all alike, since large ones would be slow to draw."""
    hidden, inner, head_size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_size, config["num_key_value_heads"] * head_size
    source = random.Random(2)

    def matrix(rows: int, columns: int) -> tuple[list[int], "array[float]"]:
        return [rows, columns], noise(source, rows * columns)

    def gains(size: int) -> tuple[list[int], "array[float]"]:
        return [size], array("f", (1 + x for x in noise(source, size)))

    layer = {
        f"self_attn.{name}_proj": matrix(rows, hidden) for name, rows in {"q": queries, "k": keys, "v": keys}.items()
    }
    layer |= {"self_attn.o_proj": matrix(hidden, queries), "mlp.down_proj": matrix(hidden, inner)}
    layer |= {f"mlp.{name}_proj": matrix(inner, hidden) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm": gains(hidden) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_norm": gains(head_size) for name in "qk"}
    tensors = {"embed_tokens": matrix(config["vocab_size"], hidden), "norm": gains(hidden)}
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return write_checkpoint(folder, config, {f"model.{name}.weight": tensor for name, tensor in tensors.items()}, dtype)


def gemma4(folder: Path, vocabulary: int) -> Path:
    """It has a window, heads of two sizes, shared keys, and values beyond the range of f16."""
    matrices = {"embed_tokens": [vocabulary, 576], "embed_tokens_per_layer": [vocabulary, 128]}
    matrices["per_layer_model_projection"] = [128, 576]
    # Each norm with its size and its typical gain.
    norms = {"norm": (576, 1.0), "per_layer_projection_norm": (32, 1.0)}
    tensors: Weights = {}
    for index, head_size in enumerate([64, 128] * 2):
        layer = f"layers.{index}"
        for name, heads in {"q": 9, "k": 3, "v": 3}.items():
            matrices[f"{layer}.self_attn.{name}_proj"] = [heads * head_size, 576]
        matrices[f"{layer}.self_attn.o_proj"] = [576, 9 * head_size]
        for name, shape in {"gate": [1536, 576], "up": [1536, 576], "down": [576, 1536]}.items():
            matrices[f"{layer}.mlp.{name}_proj"] = shape
        matrices |= {f"{layer}.per_layer_input_gate": [32, 576], f"{layer}.per_layer_projection": [576, 32]}
        norms |= {f"{layer}.{name}_layernorm": (576, 1.0) for name in ("input", "post_attention", "post_feedforward")}
        norms |= {f"{layer}.self_attn.{name}_norm": (head_size, 0.3) for name in "qk"}
        # With this gain, the MLP's inner values reach a million.
        norms[f"{layer}.pre_feedforward_layernorm"] = (576, 200.0)
        norms[f"{layer}.post_per_layer_input_norm"] = (576, 1.0)
        tensors[f"model.{layer}.layer_scalar"] = ([1], array("f", [0.8]))
    source = random.Random(3)
    for name, shape in matrices.items():
        tensors[f"model.{name}.weight"] = (shape, noise(source, shape[0] * shape[1]))
    for name, (size, gain) in norms.items():
        tensors[f"model.{name}.weight"] = ([size], array("f", (gain * (1 + x) for x in noise(source, size))))
    config = GEMMA4 | {"vocab_size": vocabulary, "vocab_size_per_layer_input": vocabulary}
    return write_checkpoint(folder, config, tensors)


def qwen35(folder: Path, vocabulary: int) -> Path:
    """It has gated DeltaNet, with its convolution and its running state, and gated attention."""
    attention = {"q_proj": [1152, 576], "k_proj": [192, 576], "v_proj": [192, 576], "o_proj": [576, 576]}
    attention |= {"q_norm": [64], "k_norm": [64]}
    delta_net = {f"in_proj_{name}": [rows, 576] for name, rows in {"qkv": 512, "z": 256, "a": 4, "b": 4}.items()}
    delta_net |= {"conv1d": [512, 1, 4], "out_proj": [576, 256]}
    shapes = {"embed_tokens": [vocabulary, 576], "norm": [576]}
    tensors: Weights = {}
    for index, (mixer, parts) in enumerate(
        [("linear_attn", delta_net), ("self_attn", attention), ("linear_attn", delta_net)]
    ):
        layer = f"layers.{index}"
        shapes |= {f"{layer}.{mixer}.{name}": shape for name, shape in parts.items()}
        for name, shape in {"gate": [1536, 576], "up": [1536, 576], "down": [576, 1536]}.items():
            shapes[f"{layer}.mlp.{name}_proj"] = shape
        shapes |= {f"{layer}.{name}_layernorm": [576] for name in ("input", "post_attention")}
        if parts is delta_net:
            tensors[f"model.{layer}.{mixer}.norm.weight"] = ([64], array("f", [1] * 64))
            tensors[f"model.{layer}.{mixer}.A_log"] = ([4], array("f", [-5, -3, -1, 1]))
            tensors[f"model.{layer}.{mixer}.dt_bias"] = ([4], array("f", [0.5] * 4))
    source = random.Random(4)
    tensors |= {f"model.{name}.weight": (shape, noise(source, math.prod(shape))) for name, shape in shapes.items()}
    return write_checkpoint(folder, QWEN35 | {"vocab_size": vocabulary}, tensors)


def write_checkpoint(folder: Path, config: Json, tensors: Weights, dtype: str = "F32") -> Path:
    folder.mkdir()
    size, vocabulary = {"F32": 4, "BF16": 2}[dtype], config["vocab_size"]
    header, offset = {}, 0
    for name, (shape, values) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size * len(values)]}
        offset += size * len(values)
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, values in tensors.values():
            # A bf16 is the upper half of an f32.
            file.write(values if dtype == "F32" else array("H", values.tobytes())[1::2])
    spellings = [*string.ascii_letters, *(f"<{id}>" for id in range(len(string.ascii_letters), vocabulary))]
    model = {"type": "BPE", "vocab": {spelling: id for id, spelling in enumerate(spellings)}, "merges": []}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "decoder": decoder}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
