"""Trains a small model that has every layer of `vkgraph::nn`, for integration/training.rs.

`python every_layer.py` writes every_layer.safetensors: the first state, the batches, and under
`trained.` the state after them.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 4, (3, 2), stride=2, padding=1, groups=2, bias=False)
        self.batch_norm = nn.BatchNorm2d(4)
        self.up = nn.ConvTranspose1d(4, 8, 3, stride=2)
        self.group_norm = nn.GroupNorm(2, 8)
        self.words = nn.Embedding(6, 8)
        self.norms = nn.ModuleList([nn.LayerNorm(8), nn.RMSNorm(8, eps=1e-5)])
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, images: Tensor, words: Tensor) -> Tensor:
        features = self.batch_norm(self.conv(images)).relu().flatten(2)
        context = self.group_norm(self.up(features)).transpose(1, 2)
        x = self.words(words)
        x = x + self.attention(self.norms[0](x), context, context)[0]
        return self.head(self.norms[1](x))


def state(model: Model, prefix: str) -> dict[str, Tensor]:
    floats = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}
    return {prefix + name: x.float() for name, x in floats.items()}


torch.manual_seed(1)
model = Model().double()
images = torch.randn(6, 2, 2, 4, 3)
words, classes = torch.randint(6, (6, 2, 3)), torch.randint(5, (6, 2, 3))
model.load_state_dict(state(model, ""), strict=False)
tensors = state(model, "") | {"images": images, "words": words.int(), "classes": classes.int()}

# The keys' bias has no effect, so its gradient is rounding noise, which a tiny eps would magnify.
optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, weight_decay=0.1)
losses, norms = [], []
for run in range(6):
    logits = model(images[run].double(), words[run])
    loss = F.cross_entropy(logits.flatten(0, 1), classes[run].flatten())
    (loss / 2).backward()
    losses.append(loss.item())
    if run % 2 == 1:
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.param_groups[0]["lr"] = 0.01 * run
        optimizer.step()
        optimizer.zero_grad()

tensors |= state(model, "trained.") | {"losses": torch.tensor(losses), "norms": torch.tensor(norms)}
tensors["logits"] = model.eval()(images[0].double(), words[0]).detach().float()
save_file(tensors, Path(__file__).with_suffix(".safetensors"))
