"""Writes blocks.txt: what Python's gguf and ggml make of seeded data in each block format.

Usage: blocks.py PATH/TO/libggml-base.so

src/dtype/blocks/tests.rs makes the same data. ggml supplies what the Python package lacks: the
Q1_0 decoder and the K-quant encoders.
"""

import ctypes
import sys
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize, quantize
from numpy.typing import NDArray

BLOCKS = 1024
PLAIN = {"F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
ENCODED = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
SEARCHED = ["Q4_K", "Q5_K", "Q6_K"]
OTHERS = ["Q1_0", "Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]
CODEBOOKS = [kind.name for kind in GGMLQuantizationType if kind.name.startswith("IQ")]


def splitmix(count: int) -> NDArray[np.uint64]:
    z = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ z >> np.uint64(31), dtype=np.uint64)


def digest(words: NDArray[Any]) -> str:
    terms = words.ravel().astype(np.uint64) * (splitmix(words.size) | np.uint64(1))
    return f"{int(terms.sum()):016x}"


def weights() -> NDArray[np.float32]:
    parts = splitmix(16384).view(np.uint8).reshape(-1, 8).astype(np.float32)
    scale = np.where(parts[:, 4] < 3, np.float32(0.004), np.float32(0.001))
    values: NDArray[np.float32] = (parts[:, :4].sum(axis=1) - np.float32(510)) * scale
    values[:256] = 0
    return values


def call(function: Any, source: NDArray[Any], out: NDArray[Any], count: int) -> None:
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (source, out)]
    function(*pointers, ctypes.c_int64(count))


def decode_random(name: str, ggml: ctypes.CDLL) -> NDArray[np.float32]:
    kind = GGMLQuantizationType[name]
    length, size = GGML_QUANT_SIZES[kind]
    data = splitmix(BLOCKS * size).astype(np.uint8)
    if name in PLAIN:
        return data.view(PLAIN[name]).astype(np.float32)
    if name == "Q1_0":
        values = np.zeros(BLOCKS * length, np.float32)
        call(ggml.dequantize_row_q1_0, data, values, values.size)
        return values
    return dequantize(data, kind).astype(np.float32)


def search_error(name: str, ggml: ctypes.CDLL) -> float:
    kind, values = GGMLQuantizationType[name], weights()
    data = np.zeros(values.size // 256 * GGML_QUANT_SIZES[kind][1], np.uint8)
    call(ggml[f"quantize_row_q{name[1:]}_ref"], values, data, values.size)
    misses = (dequantize(data, kind) - values).astype(np.float64)
    return float(np.sqrt(np.mean(misses**2)))


def main() -> None:
    ggml = ctypes.CDLL(sys.argv[1])
    np.seterr(all="ignore")
    lines = []
    for name in [*PLAIN, *ENCODED, *SEARCHED, *OTHERS, *CODEBOOKS]:
        values = decode_random(name, ggml)
        bits = np.where(np.isnan(values), np.uint32(1), values.view(np.uint32))
        lines.append(f"decode {name} {digest(bits)}\n")
    for name in ENCODED:
        data = quantize(weights(), GGMLQuantizationType[name])
        lines.append(f"encode {name} {digest(data.view(np.uint8))}\n")
    lines += [f"error {name} {search_error(name, ggml):.8f}\n" for name in SEARCHED]
    Path(__file__).with_suffix(".txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
