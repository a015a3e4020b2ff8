"""Writes a Whisper checkpoint of transformers as the file that whisper.cpp reads."""

import json
import re
import struct
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

MAGIC = b"lmgg"
# The header's sizes, by their keys in config.json.
SIZES = [
    "vocab_size",
    "max_source_positions",
    "d_model",
    "encoder_attention_heads",
    "encoder_layers",
    "max_target_positions",
    "d_model",
    "decoder_attention_heads",
    "decoder_layers",
    "num_mel_bins",
]
# From transformers' names to OpenAI's, applied in this order.
NAMES = {
    r"^model\.": "",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "layers": "blocks",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def vocabulary(path: Path) -> list[bytes]:
    """Byte-level BPE shows each byte that is not printable as a character from 256 on."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    byte_of = {chr(byte): byte for byte in shown} | {chr(256 + i): b for i, b in enumerate(hidden)}
    ids = json.loads(path.read_text())
    ids.pop("<|endoftext|>", None)
    return [bytes(byte_of[it] for it in token) for token in sorted(ids, key=ids.get)]


def convert(checkpoint: Path, output: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    features = json.loads((checkpoint / "preprocessor_config.json").read_text())
    filters = np.array(features["mel_filters"], np.float32)
    tokens = vocabulary(checkpoint / "vocab.json")
    parts = [MAGIC, integers(*(config[key] for key in SIZES), 1)]
    parts += [integers(*filters.shape), filters.tobytes(), integers(len(tokens))]
    parts += [integers(len(token)) + token for token in tokens]
    for name, values in load_file(checkpoint / "model.safetensors").items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        is_half = values.ndim > 1 and name.endswith("weight")
        values = values.astype(np.float16 if is_half else np.float32)
        shape = (len(values), 1) if re.search(r"conv\d\.bias", name) else values.shape
        parts += [integers(len(shape), len(name), is_half, *reversed(shape)), name.encode()]
        parts.append(values.tobytes())
    output.write_bytes(b"".join(parts))
