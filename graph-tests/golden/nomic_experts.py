"""Nomic BERT with experts, which transformers lacks: its settings, its tensors and its arithmetic.

Where `mlp.experts.bias` is 0, llama.cpp gives the same embeddings. Its converter drops that bias.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

WIDTH, HEADS, INNER, EXPERTS, USED, LAYERS, BASE = 64, 4, 96, 4, 2, 4, 10_000
ON = "qkv_proj_bias mlp_fc1_bias mlp_fc2_bias scale_attn_weights"
OFF = "add_pooling_layer causal expert_choice_router moe_normalize_expert_weights prenorm"
# Under the names of nomic-embed-text-v2-moe.
CONFIG = {
    "model_type": "nomic_bert", "architectures": ["NomicBertModel"], "activation_function": "gelu",
    "n_embd": WIDTH, "n_head": HEADS, "n_inner": INNER, "n_layer": LAYERS, "n_positions": 2048,
    "max_trained_positions": 2048, "layer_norm_epsilon": 1e-5, "type_vocab_size": 1,
    "vocab_size": 384, "pad_token_id": 1, "rotary_emb_base": BASE, "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False, "rotary_emb_scale_base": None, "moe_every_n_layers": 2,
    "num_experts": EXPERTS, "moe_top_k": USED, "num_shared_experts": 0, "ffn_div": 1,
    "moe_impl": "megablocks", "moe_resid_pdrop": 0.0, "router_aux_loss_coef": 0.1,
    **dict.fromkeys(ON.split(), True), **dict.fromkeys(OFF.split(), False),
}  # fmt: skip


def shapes() -> dict[str, list[int]]:
    result = {
        "embeddings.word_embeddings.weight": [384, WIDTH],
        "embeddings.token_type_embeddings.weight": [1, WIDTH],
    }
    biased = {"emb_ln": [WIDTH]}
    for layer in range(LAYERS):
        at = f"encoder.layers.{layer}"
        biased |= {f"{at}.attn.Wqkv": [3 * WIDTH, WIDTH], f"{at}.attn.out_proj": [WIDTH, WIDTH]}
        biased |= {f"{at}.norm1": [WIDTH], f"{at}.norm2": [WIDTH]}
        if layer % 2 == 0:
            biased |= {f"{at}.mlp.fc1": [INNER, WIDTH], f"{at}.mlp.fc2": [WIDTH, INNER]}
        else:
            result |= {f"{at}.mlp.experts.mlp.w{n}": [EXPERTS * INNER, WIDTH] for n in (1, 2)}
            result[f"{at}.mlp.router.layer.weight"] = [EXPERTS, WIDTH]
            result[f"{at}.mlp.experts.bias"] = [WIDTH]
    for name, shape in biased.items():
        result |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return dict(sorted(result.items()))


def run(arrays: dict[str, Any], ids: Any) -> Any:
    """Takes and gives what a model of transformers does."""
    weights = {name: torch.tensor(array) for name, array in arrays.items()}

    def linear(name: str, x: Any) -> Any:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: Any) -> Any:
        gain, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return functional.layer_norm(x, [WIDTH], gain, bias, 1e-5)

    def rotated(x: Any) -> Any:
        a, b = x.chunk(2, -1)
        pairs = torch.arange(a.shape[-1]) / a.shape[-1]
        angles = torch.arange(x.shape[-2])[:, None] * float(BASE) ** -pairs
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def experts(name: str, x: Any) -> Any:
        scores, chosen = (x @ weights[f"{name}.router.layer.weight"].T).softmax(-1).topk(USED)
        up, down = (weights[f"{name}.experts.mlp.w{n}"].view(EXPERTS, INNER, -1) for n in (1, 2))
        inner = functional.gelu(torch.einsum("tw,teiw->tei", x, up[chosen]))
        mixed = torch.einsum("te,tei,teiw->tw", scores, inner, down[chosen])
        return mixed + weights[f"{name}.experts.bias"]

    x = weights["embeddings.word_embeddings.weight"][ids[0]]
    x = norm("emb_ln", x + weights["embeddings.token_type_embeddings.weight"])
    for layer in range(LAYERS):
        at = f"encoder.layers.{layer}"
        q, k, v = linear(f"{at}.attn.Wqkv", x).view(len(x), 3, HEADS, -1).permute(1, 2, 0, 3)
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v)
        x = norm(f"{at}.norm1", x + linear(f"{at}.attn.out_proj", mixed.transpose(0, 1).flatten(1)))
        if layer % 2 == 0:
            y = linear(f"{at}.mlp.fc2", functional.gelu(linear(f"{at}.mlp.fc1", x)))
        else:
            y = experts(f"{at}.mlp", x)
        x = norm(f"{at}.norm2", x + y)
    return SimpleNamespace(last_hidden_state=x[None])
