"""Writes definitions.json: what transformers and sentence-transformers make of the checkpoints of
checkpoints.json, with settings that llama.cpp ignores or reads in another way.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from checkpoints import Json, patched, seeded
from safetensors.numpy import save_file
from sentence_transformers import SentenceTransformer

GOLDEN = json.loads(Path(__file__).with_name("checkpoints.json").read_text(encoding="utf-8"))

# Of a row of logits, only this many are kept.
KEPT = 24
TEXT = "The rain in Spain doesn't stay"


def yarn(**settings: Any) -> Json:
    usual = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}
    return {"rope_parameters": usual | {"original_max_position_embeddings": 64} | settings}


SLIDING, FULL = "sliding_attention", "full_attention"
# Each is a checkpoint, changes to its settings, and a number of tokens.
LOGITS: dict[str, tuple[str, Json, int]] = {
    "phi3 with a window": ("fused", {"sliding_window": 8}, 40),
    "mistral with a window": ("mistral", {"sliding_window": 8}, 40),
    "gemma2 with a pattern": ("gemma2", {"layer_types": [FULL, SLIDING]}, 40),
    "longrope within the original context": ("longrope", {}, 64),
    "longrope beyond it": ("longrope", {}, 65),
}
# The changes, and the keys under `rope.scaling` that llama.cpp's converter has for them.
YARN: list[tuple[Json, Json]] = [
    ({"attention_factor": 1.5}, {"yarn_attn_factor": 1.5}),
    ({"attention_factor": 1.0}, {"yarn_attn_factor": 1.0}),
    ({"beta_fast": 4, "beta_slow": 2}, {"yarn_beta_fast": 4, "yarn_beta_slow": 2}),
    ({"beta_fast": 8, "truncate": False}, {"yarn_beta_fast": 8, "yarn_truncate": False}),
    ({"mscale": 1.0, "mscale_all_dim": 3.0}, {"yarn_log_multiplier": 3.0}),
    # `attn_factor` of DeepSeek's Qwen3, which cancels the usual gain.
    ({"attention_factor": 1.0}, {"yarn_attn_factor": 0.8782488562869419}),
]
# Each is a checkpoint, a pooling, and the outputs, bias and activation of each dense layer.
EMBEDDINGS: dict[str, tuple[str, str, list[tuple[int, bool, str]]]] = {
    "mean of a decoder": ("llama3", "mean_tokens", []),
    "last token and a projection": ("mistral", "lasttoken", [(16, False, "linear.Identity")]),
    "first token and two layers": (
        "bert",
        "cls_token",
        [(32, True, "activation.Tanh"), (16, True, "linear.Identity")],
    ),
}


def save(folder: Path, name: str, changes: Json, more_files: Json) -> None:
    case = GOLDEN["cases"][name]
    tokenizer = patched(GOLDEN["tokenizers"][case["tokenizer"]], case["tokenizer_changes"])
    config = case["files"]["config.json"] | changes
    files = case["files"] | more_files | {"config.json": config, "tokenizer.json": tokenizer}
    for path, value in files.items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(value))
    save_file(seeded(case["shapes"]), folder / "model.safetensors", {"format": "pt"})


def rounded(values: Any) -> list[float]:
    return [round(float(value), 6) for value in values]


def logits_golden(name: str, changes: Json, count: int) -> Json:
    tokens = [(7 * i * i + 3 * i + 1) % 300 for i in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), name, changes, {})
        auto: Any = transformers.AutoModelForCausalLM
        model = auto.from_pretrained(folder, attn_implementation="eager")
        logits = rounded(model(torch.tensor([tokens])).logits[0, -1, :KEPT])
    return {"checkpoint": name, "changes": changes, "tokens": count, "logits": logits}


def embedding_golden(name: str, pooling: str, layers: list[tuple[int, bool, str]]) -> Json:
    modes = {f"pooling_mode_{mode}": mode == pooling for mode in ("mean_tokens", pooling)}
    files: Json = {"1_Pooling/config.json": {"word_embedding_dimension": 64} | modes}
    shapes, inputs = {}, 64
    for index, (outputs, bias, activation) in enumerate(layers, start=2):
        files[f"{index}_Dense/config.json"] = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": bias,
            "activation_function": f"torch.nn.modules.{activation}",
        }
        shapes[f"{index}_Dense"] = {"linear.bias": [outputs]} if bias else {}
        shapes[f"{index}_Dense"]["linear.weight"] = [outputs, inputs]
        inputs = outputs
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), *((path, "Dense") for path in shapes)]
    files["modules.json"] = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(steps)
    ]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
        settings["pad_token"] = "[PAD]" if name == "bert" else "<unk>"
        save(Path(folder), name, {}, files | {"tokenizer_config.json": settings})
        for path, tensors in shapes.items():
            save_file(seeded(tensors), Path(folder, path, "model.safetensors"))
        model = SentenceTransformer(folder, device="cpu")
        tokens = model.tokenizer(TEXT)["input_ids"]
        embedding = rounded(model.encode(TEXT, normalize_embeddings=True))
    source = {"checkpoint": name, "files": files, "dense": shapes}
    return source | {"tokens": tokens, "embedding": embedding}


def main() -> None:
    torch.set_grad_enabled(False)
    golden = {
        "logits": {name: logits_golden(*case) for name, case in LOGITS.items()},
        "yarn": [
            logits_golden("llama-yarn", yarn(**changes), 80) | {"keys": keys}
            for changes, keys in YARN
        ],
        "embeddings": {name: embedding_golden(*case) for name, case in EMBEDDINGS.items()},
    }
    text = json.dumps(golden, separators=(",", ":"))
    Path(__file__).with_suffix(".json").write_text(text + "\n")


if __name__ == "__main__":
    main()
