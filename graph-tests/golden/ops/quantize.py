"""What ggml's own quantizers make of floats, for each type that a graph can write."""

from functools import partial

import ggml
from harness import Goldens
from torch import Tensor

TYPES = {"Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "IQ4_NL": 20}

g = Goldens()


def round_trip(x: Tensor, ggml_type: int) -> Tensor:
    node = ggml.op("cast", ggml.op("cast", x, ggml_type), ggml.F32)
    return ggml.computed(node, x.shape)


for name, number in TYPES.items():
    g.case("cpy", f"as ggml rounds to {name}", [(2, 64)], partial(round_trip, ggml_type=number))
g.save(__file__)
