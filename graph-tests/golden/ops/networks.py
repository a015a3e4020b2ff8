"""Whole blocks of vision models. Each gets its parameters as one vector, in the module's order."""

from typing import Any

import torch
import torch.nn.functional as F
from harness import Goldens
from torch import Tensor, nn
from transformers import DeformableDetrConfig, SwinConfig
from transformers.models.deformable_detr.modeling_deformable_detr import DeformableDetrDecoderLayer
from transformers.models.swin.modeling_swin import SwinLayer

g = Goldens()


def parameters(module: Any) -> Tensor:
    return torch.randn(sum(p.numel() for p in module.parameters())) * 0.4


def loaded(module: Any, vector: Tensor) -> Any:
    nn.utils.vector_to_parameters(vector, module.double().eval().requires_grad_(False).parameters())
    return module


def swin(x: Tensor, vector: Tensor) -> Tensor:
    return loaded(swin_layer, vector)(x.flatten(1, 2), (6, 9))[0].reshape(x.shape)


def deformable(memory: Tensor, scorer: Tensor, places: Tensor, at: Tensor, vector: Tensor) -> Tensor:
    """The five best-scored places of the memory become the queries."""
    chosen = (memory[0] @ scorer.T).amax(-1).topk(5).indices
    return loaded(decoder_layer, vector)(
        memory[:, chosen],
        at,
        places[None, chosen, None].sigmoid().expand(1, 5, 2, 2),
        torch.tensor(LEVELS),
        LEVELS,
        torch.tensor([0, 20]),
        memory,
    )


def denoise(x: Tensor, time: Tensor, vector: Tensor) -> Tensor:
    """Predicts the noise with one level of a U-Net, and takes a DDIM step from 0.5 to 0.7."""
    embed, down, norm1, conv1, norm2, conv2, skip, up = loaded(unet, vector)
    angles = time * 10_000 ** (-torch.arange(4) / 4).double()
    shift = embed(torch.cat([angles.cos(), angles.sin()]))[:, None, None]
    low = down(x)
    low = conv2(F.silu(norm2(conv1(F.silu(norm1(low))) + shift))) + skip(low)
    noise = up(torch.cat([F.interpolate(low, scale_factor=2), x], dim=1))
    return 0.7**0.5 * (x - 0.5**0.5 * noise) / 0.5**0.5 + 0.3**0.5 * noise


swin_layer = SwinLayer(SwinConfig(window_size=3, mlp_ratio=2), 8, (6, 9), 2, shift_size=1)
g.case("window_partition", "swin block", [(1, 6, 9, 8), parameters(swin_layer)], swin)

LEVELS = [(4, 5), (2, 3)]
decoder_layer = DeformableDetrDecoderLayer(
    DeformableDetrConfig(
        d_model=8,
        decoder_attention_heads=2,
        decoder_n_points=3,
        num_feature_levels=2,
        decoder_ffn_dim=12,
    )
)
operands = [(1, 26, 8), (3, 8), (26, 2), (1, 5, 8), parameters(decoder_layer)]
g.case("ms_deform_attn", "decoder layer", operands, deformable)

unet = nn.ModuleList(
    [
        nn.Linear(8, 12),
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 12, 3, padding=1),
        nn.GroupNorm(2, 12),
        nn.Conv2d(12, 12, 3, padding=1),
        nn.Conv2d(4, 12, 1),
        nn.Conv2d(14, 2, 3, padding=1),
    ]
)
g.case("resblock", "u-net step", [(1, 2, 6, 8), torch.tensor([7.0]), parameters(unet)], denoise)
g.save(__file__)
