#!/usr/bin/env python3
"""Compares vkgraph with transformers on seeded checkpoints, as llama.cpp's converter writes them.

    compare_transformers.py VKGRAPH FOLDER/THAT/HOLDS/conversion [CASE ...]

So the files have the keys and the tensors of published ones. Each error is the NMSE of the logits.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

Json = dict[str, Any]

LIMIT = 1e-8
TOKENS = [(7 * i * i + 3 * i + 1) % 61 for i in range(24)]
BASE: Json = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 0}
BASE |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
BASE |= {"max_position_embeddings": 64, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS: Json = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED: Json = EXPERTS | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
ROUTED |= {"routed_scaling_factor": 1.5, "first_k_dense_replace": 1}
LATENT: Json = ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
GEMMA4: Json = {"num_hidden_layers": 4, "head_dim": 16, "global_head_dim": 32, "sliding_window": 8}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}


def yarn(gain: float, **more: float) -> Json:
    settings = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "mscale": gain}
    settings |= {"mscale_all_dim": gain, "original_max_position_embeddings": 16}
    return {"rope_parameters": settings | more}


# Each is a model type and its settings.
CASES: dict[str, tuple[str, Json]] = {
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 64},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "deepseek-v2": ("deepseek_v2", LATENT | yarn(0.707) | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", LATENT | yarn(1.0) | {"num_nextn_predict_layers": 0}),
    "ministral3": ("ministral3", yarn(1.0, llama_4_scaling_beta=0.5) | {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 16}),
    "glm4moe": ("glm4_moe", ROUTED | {"use_qk_norm": True, "num_nextn_predict_layers": 0}),
    "llama4": (
        "llama4_text",
        {"num_hidden_layers": 4, "head_dim": 16, "intermediate_size_mlp": 128}
        | {"num_local_experts": 4, "interleave_moe_layer_step": 2}
        | {"attention_chunk_size": 7, "floor_scale": 5},
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    ),
    "lfm2moe": (
        "lfm2_moe",
        EXPERTS
        | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4},
    ),
    "granitehybrid": (
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8, "mamba_d_state": 16}
        | {"num_local_experts": 4, "shared_intermediate_size": 48, "mamba_chunk_size": 8},
    ),
    "minimax-m2": (
        "minimax_m2",
        {"head_dim": 16, "rotary_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "nemotron-h": (
        "nemotron_h",
        EXPERTS
        | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 16}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16}
        | {"moe_shared_expert_intermediate_size": 48, "moe_latent_size": 32, "chunk_size": 8},
    ),
    "olmo3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 8}),
    "qwen2moe": ("qwen2_moe", EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
}
# The converter leaves these out, because they are the same in all published models.
KEYS = {"llama4": {"attention.sliding_window": 7, "attention.temperature_length": 5}}


def seeded(name: str) -> Any:
    model_type, settings = CASES[name]
    config = transformers.AutoConfig.for_model(model_type, **(BASE | settings))
    auto: Any = transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    for key, tensor in model.state_dict().items():
        is_gain = tensor.ndim == 1 and not key.endswith("bias")
        tensor.normal_(float(is_gain), 0.15)
    return model


def convert(name: str, folder: Path, model: Any) -> Path:
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    model.save_pretrained(folder)
    # The converter expects these settings as published checkpoints spell them.
    config = folder / "config.json"
    spelled = {key: it for key, it in CASES[name][1].items() if key == "layer_types"}
    config.write_text(json.dumps(json.loads(config.read_text()) | spelled))
    # Gemma's converter counts the tokens.
    tokenizer = {"model": {"vocab": list(range(BASE["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    kind = conversion.get_model_class(type(model).__name__)
    kind = getattr(kind, "Ministral3Model", kind)

    def set_vocab(self: Any) -> None:
        for key, value in KEYS.get(name, {}).items():
            self.gguf_writer.add_uint32(f"{self.gguf_writer.arch}.{key}", value)

    members = {"set_vocab": set_vocab, "model_arch": kind.model_arch}
    file = folder / "model.gguf"
    type("WithoutVocabulary", (kind,), members)(folder, gguf.LlamaFileType.ALL_F32, file).write()
    return file


def error(vkgraph: Path, name: str) -> float:
    model = seeded(name)
    expected = model(torch.tensor([TOKENS])).logits[0].numpy()
    with tempfile.TemporaryDirectory() as folder:
        file, out = convert(name, Path(folder), model), Path(folder, "out.npy")
        options = ["--tokens", ",".join(map(str, TOKENS)), "--cache-type", "f32", "--device", "cpu"]
        subprocess.run([vkgraph, "logits", file, "-o", out, *options], check=True)
        return float(np.sum((np.load(out) - expected) ** 2) / np.sum(expected**2))


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cli.add_argument("vkgraph", type=Path)
    cli.add_argument("converter", help="llama.cpp's folder; its gguf must be importable too")
    cli.add_argument("cases", nargs="*")
    args = cli.parse_args()
    sys.path.insert(0, args.converter)
    torch.set_grad_enabled(False)
    errors = {name: error(args.vkgraph, name) for name in args.cases or CASES}
    for name, value in errors.items():
        print(f"{name:12} {value:.1e}")
    sys.exit(0 if all(it < LIMIT for it in errors.values()) else "some differ from transformers")


if __name__ == "__main__":
    main()
