"""Fits a line with AdamW on groups of batches, for `a_checkpoint_loads_after_accumulate_changes`."""

import copy
from pathlib import Path

import torch
from safetensors.torch import save_file

torch.manual_seed(1)
start = torch.nn.Linear(2, 2)
tensors = {f"line.{name}": value for name, value in start.state_dict().items()}
for groups in ["1 1 1 2 2", "2 2 1 1", "2 3 3", "4 4 2"]:
    line = copy.deepcopy(start)
    optimizer = torch.optim.AdamW(line.parameters(), lr=0.1)
    run = 0
    for size in map(int, groups.split()):
        optimizer.zero_grad()
        for _ in range(size):
            run += 1
            x = (torch.tensor([[1.0, 2.0], [3.0, 5.0]]) * run).cos()
            (torch.nn.functional.mse_loss(line(x), x * 3 - 1) / size).backward()
        optimizer.step()
    tensors[groups] = line.weight.detach()
save_file(tensors, Path(__file__).with_suffix(".safetensors"))
