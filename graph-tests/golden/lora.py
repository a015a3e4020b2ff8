"""Checks the first losses of examples/lora.rs against transformers and PyTorch's AdamW.

    vkgraph convert CHECKPOINT -o model.gguf --type f32
    python lora.py EXAMPLE CHECKPOINT model.gguf TEXT [FLAGS OF THE EXAMPLE...]

EXAMPLE is the built example, and CHECKPOINT a folder with a Llama model such as SmolLM2. It fails
if a loss is more than 1% off.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from gguf import GGUFReader
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

STEPS, TOKENS, RATE = 10, 32, 1e-3
TARGETS = {"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": "o_proj"}


class Adapted(nn.Module):
    """B starts at zero, so it does not matter that GGUF orders the rows of Q and K otherwise."""

    def __init__(self, base: nn.Linear, a: Tensor) -> None:
        super().__init__()
        self.base, self.a = base, nn.Parameter(a)
        self.b = nn.Parameter(torch.zeros(base.out_features, len(a)))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * F.linear(F.linear(x, self.a), self.b)


example, checkpoint, gguf, text, *flags = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    adapter = f"{folder}/adapter.gguf"
    command = [example, gguf, text, "-o", adapter, f"--tokens={TOKENS}", f"--rate={RATE}", *flags]
    report = subprocess.check_output([*command, f"--steps={STEPS}"], text=True)
    ours = [float(loss) for loss in re.findall(r"loss ([\d.]+)", report)]
    # With no steps, the adapter holds the first values.
    subprocess.check_call([*command, "--steps=0"])
    first = {it.name: torch.tensor(it.data) for it in GGUFReader(adapter).tensors}

model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).requires_grad_(False)
for number, layer in enumerate(model.model.layers):
    for target, name in TARGETS.items():
        a = first[f"blk.{number}.{target}.weight.lora_a"]
        setattr(layer.self_attn, name, Adapted(getattr(layer.self_attn, name), a))
parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.AdamW(parameters)
ids = torch.tensor(AutoTokenizer.from_pretrained(checkpoint).encode(Path(text).read_text()))

assert len(ours) == STEPS, report
errors = []
for step, our_loss in enumerate(ours):
    start = min(step % -(-(len(ids) - 1) // TOKENS) * TOKENS, len(ids) - 1 - TOKENS)
    tokens = ids[start : start + TOKENS + 1]
    loss = F.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:])
    loss.backward()
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.param_groups[0]["lr"] = RATE * (1 - step / STEPS)
    optimizer.step()
    optimizer.zero_grad()
    errors.append(abs(our_loss / loss.item() - 1))
    print(f"step {step + 1}: vkgraph {our_loss:.5f}, PyTorch {loss.item():.5f}, {errors[-1]:.4%}")
sys.exit(max(errors) > 0.01)
