"""Writes the cases that `backend-ops onnx FOLDER` runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from safetensors.numpy import save_file

Tensors = Mapping[str, NDArray[Any]]


def record(model: Path, runs: Sequence[tuple[Tensors, Tensors]], **limits: float) -> None:
    """Stores each run's inputs and outputs, and the tolerances, beside the model."""
    tensors = {
        f"{run}/{side}/{name}": np.array(value, order="C")
        for run, sides in enumerate(runs)
        for side, values in zip(("in", "out"), sides, strict=True)
        for name, value in values.items()
    }
    metadata = {key: repr(value) for key, value in limits.items()}
    save_file(tensors, model.with_suffix(".safetensors"), metadata)


def record_onnxruntime(model: Path, inputs: Sequence[Tensors], **limits: float) -> None:
    """The same, with the outputs that onnxruntime gives for the nodes as they are written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    outputs = [dict(zip(names, session.run(names, dict(run)), strict=True)) for run in inputs]
    record(model, list(zip(inputs, outputs, strict=True)), **limits)
