"""Writes whole models as cases, with onnxruntime's answers: published files, and PyTorch's exports.

python models.py FOLDER [NAME...] && backend-ops onnx FOLDER
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from case import Tensors, record_onnxruntime
from exports import EXAMPLES, export
from huggingface_hub import hf_hub_download

KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
random = np.random.default_rng(0)


def sentences() -> list[Tensors]:
    runs: list[Tensors] = []
    for shape in [(1, 128), (3, 21)]:
        ids, mask = random.integers(1000, 30000, shape), np.ones(shape, np.int64)
        mask[-1, -4:] = 0
        runs.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * mask})
    return runs


def phonemes() -> list[Tensors]:
    """The scales of the noise are 0, so that the voice is the same in each run."""
    scales = np.array([0, 1, 0], np.float32)
    return [
        {"input": random.integers(3, 100, (1, n)), "input_lengths": np.array([n]), "scales": scales}
        for n in (23, 12)
    ]


def styled_phonemes() -> list[Tensors]:
    style = np.zeros((1, 256), np.float32)
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 0]])
    return [{"input_ids": ids, "style": style, "speed": np.ones(1, np.float32)}]


def with_recorded_phases(model: onnx.ModelProto, inputs: Tensors) -> None:
    """Makes constants of the phases that Kokoro takes of its own excitation's spectrum.

    Most bins hold only rounding errors, so no two programs agree on them. onnxruntime's own answer
    changes by two fifths if the style does by 1e-6.
    """
    name = "/decoder/decoder/generator/Where_1_output_0"
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    [phases] = onnxruntime.InferenceSession(model.SerializeToString()).run([name], inputs)
    del model.graph.output[-1]
    model.graph.node.remove(next(node for node in model.graph.node if name in node.output))
    model.graph.initializer.append(onnx.numpy_helper.from_array(phases, name))


# A repository, a file, its inputs and an absolute tolerance.
PUBLISHED: dict[str, tuple[str, str, Callable[[], list[Tensors]], float]] = {
    "xenova_minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentences, 1e-4),
    # One activation that rounds the other way changes all later ones. The tolerance is this
    # file's distance from the float one, and `small_models.py` has the exact integer products.
    "xenova_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentences, 0.45),
    "piper": (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        phonemes,
        1e-3,
    ),
    # Its voices are not needed. Without one its samples reach 30, and this is a thousandth of that.
    "kokoro": (KOKORO, "onnx/model.onnx", styled_phonemes, 0.03),
}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or [*PUBLISHED, *EXAMPLES]:
        path = folder / f"{name}.onnx"
        if name in PUBLISHED:
            repository, file, inputs, tolerance = PUBLISHED[name]
            model, recorded = onnx.load(hf_hub_download(repository, file)), inputs()
            if repository == KOKORO:
                with_recorded_phases(model, recorded[0])
            onnx.save(model, path)
            record_onnxruntime(path, recorded, absolute=tolerance)
            continue
        torch.manual_seed(0)
        example = EXAMPLES[name](False)
        export(example, path)
        runs = [{key: value.numpy() for key, value in run.items()} for run in example.runs]
        del example
        record_onnxruntime(path, runs, relative=1e-3, absolute=1e-3, read_backs=2)


if __name__ == "__main__":
    main()
