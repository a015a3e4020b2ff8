"""Writes sample.gguf with Python's gguf: a key of every type, and two tensors."""

from pathlib import Path

import numpy as np
from gguf.constants import GGMLQuantizationType, GGUFValueType
from gguf.gguf_writer import GGUFWriter
from gguf.quants import quantize

writer = GGUFWriter(Path(__file__).with_name("sample.gguf"), "sample")
for bits in (8, 16, 32, 64):
    writer.add_key_value(f"u{bits}", 100, GGUFValueType[f"UINT{bits}"])
    writer.add_key_value(f"i{bits}", 100, GGUFValueType[f"INT{bits}"])
writer.add_float32("f32", 0.25)
writer.add_float64("f64", 0.25)
writer.add_bool("flag", True)
writer.add_array("words", ["a", "größe", "\n"])
writer.add_array("integers", [1, -2, 3])
writer.add_array("floats", [0.5, -1.0])

Q8_0 = GGMLQuantizationType.Q8_0
writer.add_tensor("ramp", np.arange(6, dtype=np.float32).reshape(2, 3))
writer.add_tensor("flat", quantize(np.full((2, 32), 127, np.float32), Q8_0), raw_dtype=Q8_0)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
