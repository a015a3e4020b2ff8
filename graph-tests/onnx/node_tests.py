"""Writes the onnx package's own node tests as cases, with their own tolerances.

python node_tests.py FOLDER && backend-ops onnx FOLDER
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from case import Tensors, record
from onnx import TensorProto
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

TYPES = {
    getattr(TensorProto, name)
    for name in ("FLOAT", "FLOAT16", "INT8", "UINT8", "INT32", "INT64", "BOOL")
}
# Image decoding, text, optionals and random numbers.
ASIDE = ("ImageDecoder", "TfIdfVectorizer", "Optional", "Random", "Bernoulli")


def operators(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def named(ports: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> Tensors:
    return {
        port.name: onnx.numpy_helper.to_array(it) if isinstance(it, TensorProto) else np.array(it)
        for port, it in zip(ports, values, strict=True)
    }


def in_doubles(model: onnx.ModelProto, inputs: Tensors) -> Tensors:
    """The recorded transforms were computed in floats, and some miss their own tolerance."""
    wide = {name: it.astype(float) if it.dtype == np.float32 else it for name, it in inputs.items()}
    outputs: Any = ReferenceEvaluator(model).run(None, wide)
    return named(model.graph.output, [it.astype(np.float32) for it in outputs])


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for case in collect_testcases():
        assert case.model and case.data_sets
        graph = case.model.graph
        types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
        is_random = "training_dropout" in case.name and "zero_ratio" not in case.name
        if types - TYPES or is_random or any(op.startswith(ASIDE) for op in operators(graph)):
            continue
        path = folder / f"{case.name.removeprefix('test_')}.onnx"
        onnx.save(case.model, path)
        runs = [(named(graph.input, a), named(graph.output, b)) for a, b in case.data_sets]
        if case.name.startswith("test_dft"):
            runs = [(inputs, in_doubles(case.model, inputs)) for inputs, _ in runs]
        record(path, runs, relative=case.rtol, absolute=case.atol)


if __name__ == "__main__":
    main()
