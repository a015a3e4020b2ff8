"""PyTorch models with example inputs, and their export to ONNX."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

Inputs = dict[str, torch.Tensor]
# Its annotations leave out most arguments of models and configurations.
hf: Any = transformers


@dataclass
class Example:
    model: Any
    # The first is exported, and all are run.
    runs: list[Inputs]
    outputs: list[str]
    # For each input, its symbolic dimensions.
    axes: dict[str, dict[int, str]] = field(default_factory=dict)


class Positional(torch.nn.Module):
    """Takes and gives tensors in order, as the exporter wants them."""

    def __init__(self, example: Example) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = example.model, example.runs[0], example.outputs

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = self.model(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(results[name] for name in self.outputs)


def running(extreme: Callable[..., torch.Tensor]) -> Callable[..., tuple[torch.Tensor]]:
    """`cummax` or `cummin` along rows, without the positions."""

    def scan(x: torch.Tensor, dim: int) -> tuple[torch.Tensor]:
        assert dim == x.ndim - 1
        places = torch.arange(x.shape[-1], device=x.device)
        earlier = torch.where(places <= places[:, None], x[..., None, :], x[..., None])
        return (extreme(earlier, -1),)

    return scan


# GroundingDINO uses these, for which the exporter has no translation.
REPLACED: dict[str, Any] = {
    "isin": lambda x, listed: (x[..., None] == listed).any(-1),
    "cummax": running(torch.amax),
    "cummin": running(torch.amin),
    "eye": lambda n, device, dtype: (torch.arange(n)[:, None] == torch.arange(n)).to(device, dtype),
}


def export(example: Example, path: Path, opset: int = 17) -> None:
    with (
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
        patch.multiple(torch, **REPLACED),
    ):
        torch.onnx.export(
            Positional(example).eval(),
            tuple(example.runs[0].values()),
            str(path),
            input_names=list(example.runs[0]),
            output_names=[f"new_{it}" if it in example.runs[0] else it for it in example.outputs],
            dynamic_axes=example.axes,
            opset_version=opset,
            dynamo=False,
        )


def pictures(*shapes: tuple[int, int, int]) -> list[Inputs]:
    return [{"pixel_values": torch.randn(batch, 3, *size)} for batch, *size in shapes]


IMAGE_AXES = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}


def minilm(seeded: bool) -> Example:
    config = hf.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = hf.BertModel(config) if seeded else hf.BertModel.from_pretrained(name)
    runs = []
    for shape in [(1, 128), (2, 19)]:
        mask = torch.ones(shape, dtype=torch.long)
        mask[-1, -3:] = 0
        runs.append({"input_ids": torch.randint(1000, 30000, shape), "attention_mask": mask})
    axes = {name: {0: "batch", 1: "tokens"} for name in runs[0]}
    return Example(model, runs, ["last_hidden_state"], axes)


def detr(seeded: bool) -> Example:
    kind = hf.DetrForObjectDetection
    if seeded:
        backbone = hf.ResNetConfig(out_features=["stage4"])
        model = kind(hf.DetrConfig(backbone_config=backbone, num_labels=91))
    else:
        model = kind.from_pretrained("facebook/detr-resnet-50")
    runs = pictures((1, 800, 1066), (2, 250, 333))
    return Example(model, runs, ["logits", "pred_boxes"], IMAGE_AXES)


def dinov2(_seeded: bool) -> Example:
    model = hf.Dinov2Model.from_pretrained("facebook/dinov2-small")
    runs = pictures((1, 224, 224), (2, 140, 182))
    return Example(model, runs, ["last_hidden_state"], IMAGE_AXES)


def resnet50(_seeded: bool) -> Example:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return Example(model, pictures((1, 224, 224)), ["logits"], {"pixel_values": {0: "batch"}})


def grounding_dino(_seeded: bool, size: tuple[int, int] = (800, 1066)) -> Example:
    """The default configuration is the published one with Swin-T."""
    model = hf.GroundingDinoForObjectDetection(hf.GroundingDinoConfig())
    runs = []
    # "a cat. a remote control." and "a dog. a red kite."
    for words in [[4937, 1012, 1037, 6556, 2491], [3899, 1012, 1037, 2417, 20497]]:
        ids = torch.tensor([[101, 1037, *words, 1012, 102]])
        runs.append({**pictures((1, *size))[0], "input_ids": ids})
    return Example(model, runs, ["logits", "pred_boxes"])


def unet(_seeded: bool) -> Example:
    """Stable Diffusion 1.5's."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    run = {
        "sample": torch.randn(1, 4, 32, 32),
        "timestep": torch.tensor([481.0]),
        "encoder_hidden_states": torch.randn(1, 77, 768),
    }
    return Example(model, [run], ["sample"])


def vae_decoder(_seeded: bool) -> Example:
    """Stable Diffusion 1.5's."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    model.forward = model.decode
    runs = [{"z": torch.randn(1, 4, *size)} for size in [(16, 16), (8, 12)]]
    return Example(model, runs, ["sample"], {"z": {2: "height", 3: "width"}})


# With `seeded`, none downloads anything but DINOv2.
EXAMPLES: dict[str, Callable[[bool], Example]] = {
    it.__name__: it for it in (minilm, detr, dinov2, resnet50, grounding_dino, unet, vae_decoder)
}
