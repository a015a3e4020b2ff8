"""Checks `vkgraph convert` on a tiny checkpoint of each architecture, and writes checkpoints.json.

Usage: checkpoints.py VKGRAPH LLAMA_CPP_BIN [CASE ...]

transformers saves each checkpoint, and vkgraph converts it. llama.cpp must then give the ids of
the checkpoint's tokenizer, and the logits or the embedding of transformers, and vkgraph
those logits too. If cases are named, the others are kept as they are. The golden file
holds what the integration tests need to build the same checkpoints, and what the files that
passed contain. LLAMA_CPP_BIN holds llama-tokenize, llama-embedding and llama-logits, a program
that takes MODEL OUT.npy GPU_LAYERS BATCH ID,ID,... and saves the logits.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from blocks import digest, splitmix
from gguf.gguf_reader import GGUFReader
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from tokenizers import (
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

Json = dict[str, Any]

TEXT = "The rain in Spain doesn't stay: 3333+777 CamelCase größe,  plainly!\n\n  They'RE <eot>✓"
VOCABULARY = 384
TOLERANCE = 0.005
GAINS = ("weight", "scale", "scalar")

WORD = r"[^\r\n\p{L}\p{N}]?"
SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACE = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = SUFFIX + "|" + WORD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACE
GPT_4O = (
    f"{WORD}{UPPER}*{LOWER}+{SUFFIX}?|{WORD}{UPPER}+{LOWER}*{SUFFIX}?"
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + SPACE
)
QWEN35 = SUFFIX + "|" + WORD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + SPACE
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def split(pattern: str, **changes: Any) -> Json:
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [step, BYTES | {"use_regex": False}]
    return {"/pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}} | changes


WHOLE_WORDS = {"/model/ignore_merges": True}
DIGITS = {"type": "Digits", "individual_digits": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": False}
# Each is a base tokenizer, and new values at some JSON pointers.
TOKENIZERS: dict[str, tuple[str, Json]] = {
    "gpt-2": ("bytes", {}),
    "smollm": ("bytes", {"/pre_tokenizer": {"type": "Sequence", "pretokenizers": [DIGITS, BYTES]}}),
    "llama-bpe": ("bytes", split(LLAMA3) | WHOLE_WORDS),
    "dbrx": ("bytes", split(LLAMA3)),
    "qwen2": ("bytes", split(LLAMA3.replace("{1,3}", "")) | {"/normalizer": {"type": "NFC"}}),
    "qwen35": ("bytes", split(QWEN35) | {"/normalizer": {"type": "NFC"}}),
    "gpt-4o": ("bytes", split(GPT_4O)),
    "tekken": ("bytes", split(GPT_4O.replace(SUFFIX + "?", "").replace("{1,3}", "")) | WHOLE_WORDS),
    "llama": ("pieces", {}),
    "metaspace": ("pieces", {"/normalizer": None, "/pre_tokenizer": METASPACE}),
    "gemma": (
        "pieces",
        {"/normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}},
    ),
    "bert": ("words", {}),
    "cased": ("words", {"/normalizer/lowercase": False}),
}
TOKENIZERS["gemma4"] = ("lines", TOKENIZERS["gemma"][1])

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 96, "max_position_embeddings": 256}
DECODER = SIZES | {"num_key_value_heads": 2, "eos_token_id": [2, 3], "pad_token_id": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0}
GRANITE |= {"residual_multiplier": 0.5, "logits_scaling": 2.0}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA4 = {"num_hidden_layers": 4, "head_dim": 16, "global_head_dim": 32, "sliding_window": 8}
GEMMA4_SMALL = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 4.0,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "head_dim": 32,
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 48}
SECTIONS = {"rope_parameters": {"rope_theta": 500.0, "mrope_section": [2, 1, 1]}}


def rope(kind: str, **settings: Any) -> Json:
    settings |= {"rope_type": kind, "rope_theta": 500.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": settings}


LONG_ROPE = rope("longrope", long_factor=[2.0, 3.0, 5.0, 7.0], short_factor=[1.0, 1.5, 2.0, 2.5])
LONG_ROPE["rope_parameters"] |= {"partial_rotary_factor": 0.5}
# Each is a model type, a tokenizer and settings.
CASES: dict[str, tuple[str, str, Json]] = {
    "llama": ("llama", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": (
        "llama",
        "llama-bpe",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "llama-yarn": ("llama", "smollm", rope("yarn", factor=4.0) | {"tie_word_embeddings": True}),
    "mistral": ("mistral", "tekken", {"sliding_window": 128, "head_dim": 32}),
    "mixtral": ("mixtral", "metaspace", EXPERTS),
    "granite": ("granite", "dbrx", GRANITE),
    "granitemoe": ("granitemoe", "gpt-2", GRANITE | EXPERTS),
    "qwen2": ("qwen2", "qwen2", {}),
    "qwen3": ("qwen3", "qwen2", rope("yarn", factor=4.0, attention_factor=1.5) | {"head_dim": 32}),
    "qwen3moe": (
        "qwen3_moe",
        "qwen2",
        EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma2": ("gemma2", "gemma", GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        "gemma",
        GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
    ),
    "gemma4": ("gemma4_text", "gemma4", GEMMA4 | GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", "gemma4", GEMMA4 | GEMMA4_EXPERTS),
    "qwen35": ("qwen3_5_text", "qwen35", DELTA_NET | SECTIONS),
    "qwen35moe": ("qwen3_5_moe_text", "qwen35", DELTA_NET | SECTIONS | QWEN_EXPERTS),
    "qwen3next": ("qwen3_next", "qwen2", DELTA_NET | QWEN_EXPERTS),
    # llama.cpp takes any model with phi3 in its name to have Phi-3's vocabulary.
    "fused": ("phi3", "llama", {}),
    "longrope": ("phi3", "gpt-4o", LONG_ROPE | {"original_max_position_embeddings": 64}),
    "gpt2": ("gpt2", "gpt-2", {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 256}),
    "bert": ("bert", "bert", SIZES),
    "bert-cased": ("bert", "cased", SIZES),
}
POOLING = {
    "modules.json": [{"path": "pool", "type": "sentence_transformers.models.Pooling"}],
    "pool/config.json": {"pooling_mode_mean_tokens": True},
}


def base_tokenizers() -> dict[str, Json]:
    special = ["<unk>", "<s>", "</s>", "<eot>"]
    begin = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    corpus = [TEXT.replace("<eot>✓", "")]

    by_bytes = Tokenizer(models.BPE())
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    by_bytes.train_from_iterator(corpus, trainer)
    by_bytes.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)

    pieces = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    pieces.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=special + fallback, show_progress=False
    )
    pieces.train_from_iterator(corpus, trainer)
    pieces.post_processor = begin
    # llama.cpp relies on Gemma 4 having no token that mixes line breaks with other characters.
    lines = Tokenizer.from_str(pieces.to_str())
    lines.train_from_iterator(corpus[0].split("\n"), trainer)

    parts = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "the", "they", "rain", "in", "spa", "##in"]
    parts += ["stay", "33", "##33", "+", ":", "!", "plain", "##ly"]
    words = Tokenizer(
        models.WordPiece({part: n for n, part in enumerate(parts)}, unk_token="[UNK]")
    )
    words.add_special_tokens(parts[:4])
    words.normalizer = normalizers.BertNormalizer()
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    words.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))

    bases = {"bytes": by_bytes, "pieces": pieces, "words": words, "lines": lines}
    result = {name: json.loads(base.to_str()) for name, base in bases.items()}
    for name in ["pieces", "lines"]:
        result[name]["added_tokens"] = result[name]["added_tokens"][: len(special)]
    return result


def patched(base: Json, changes: Json) -> Json:
    result: Json = json.loads(json.dumps(base))
    for pointer, value in changes.items():
        *parents, key = pointer.split("/")[1:]
        (result[parents[0]] if parents else result)[key] = value
    return result


def seeded(shapes: dict[str, list[int]]) -> dict[str, NDArray[np.float32]]:
    """Consecutive runs of one random stream: round 1 for gains, else round 0."""
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    stream = splitmix(sum(sizes)).astype(np.int8).astype(np.float32) / np.float32(512)
    runs = zip(shapes.items(), np.split(stream, np.cumsum(sizes)[:-1]), strict=True)
    return {
        name: run.reshape(shape) + np.float32(len(shape) == 1 and name.endswith(GAINS))
        for (name, shape), run in runs
    }


def with_mtp(shapes: dict[str, list[int]]) -> dict[str, list[int]]:
    """Published checkpoints have an MTP layer like the last one, which transformers drops."""
    width = shapes["lm_head.weight"][1]
    layer = {key.partition("layers.1.")[2]: it for key, it in shapes.items() if "layers.1." in key}
    added = {f"mtp.layers.0.{key}": shape for key, shape in layer.items()}
    for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]:
        added[f"mtp.{norm}.weight"] = [width]
    return dict(sorted((shapes | added | {"mtp.fc.weight": [width, 2 * width]}).items()))


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def check(folder: Path, file: Path, vkgraph: str, llama: Path, is_bert: bool) -> float:
    """How far llama.cpp or vkgraph is from transformers, as a share of the output's spread."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    theirs = json.loads(run(llama / "llama-tokenize", "-m", file, "-p", TEXT, "--ids"))
    assert theirs == ids, (theirs, ids)

    auto: Any = transformers.AutoModel if is_bert else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, attn_implementation="eager")
    if is_bert:
        expected = model(torch.tensor([ids])).last_hidden_state[0].mean(0).numpy()
        options = ["--embd-output-format", "array", "--embd-normalize", -1, "--embd-separator", "|"]
        actual = np.array(
            json.loads(run(llama / "llama-embedding", "-m", file, "-p", TEXT, *options))
        )
    else:
        # More than the original context, so that both sides choose the long rope factors.
        ids = [int(n) for n in splitmix(80) % np.uint64(VOCABULARY)]
        expected = model(torch.tensor([ids])).logits[0].numpy()
        run(llama / "llama-logits", file, folder / "out.npy", 0, len(ids), ",".join(map(str, ids)))
        actual = np.load(folder / "out.npy")
        options = ["--tokens", ",".join(map(str, ids)), "-o", folder / "out.npy", "--device", "cpu"]
        run(vkgraph, "logits", file, *options)
        actual = np.stack([actual, np.load(folder / "out.npy")])
    errors = np.mean((actual - expected).reshape(-1, expected.size) ** 2, axis=1)
    return float(np.sqrt(errors.max()) / expected.std())


def contents(file: Path) -> Json:
    """Every key, and one digest of all tensors in the order of their names."""
    reader = GGUFReader(file)
    keys = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    for key, value in keys.items():
        if isinstance(value, list):
            text = "\n".join(item if isinstance(item, str) else str(int(item)) for item in value)
            keys[key] = digest(np.frombuffer(text.encode(), np.uint8))
    words: list[NDArray[Any]] = []
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        # The lowest bits of rope factors depend on the maths library.
        bits = np.asarray(tensor.data).view(np.uint32).ravel() >> 8
        words += [np.frombuffer(tensor.name.encode(), np.uint8), tensor.shape[::-1], bits]
    return {"keys": keys, "tensors": digest(np.concatenate(words))}


def make_case(name: str, folder: Path, bases: dict[str, Json], vkgraph: str, llama: Path) -> Json:
    model_type, tokenizer, settings = CASES[name]
    is_bert = model_type == "bert"
    if model_type == "gpt2":
        settings = settings | {"bos_token_id": 1, "eos_token_id": 2}
    elif not is_bert:
        settings = DECODER | settings
    auto: Any = transformers.AutoModel if is_bert else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **settings)
    auto.from_config(config).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)

    weights = folder / "model.safetensors"
    shapes = {key: list(tensor.shape) for key, tensor in sorted(load_file(weights).items())}
    shapes = with_mtp(shapes) if "linear_key_head_dim" in settings else shapes
    save_file(seeded(shapes), weights, {"format": "pt"})
    files = {"config.json": json.loads((folder / "config.json").read_text())}
    if is_bert:
        files |= POOLING | {"tokenizer_config.json": {"sep_token": "[SEP]"}}
    base, changes = TOKENIZERS[tokenizer]
    for path, value in (files | {"tokenizer.json": patched(bases[base], changes)}).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(value))

    file = folder / "model.gguf"
    run(vkgraph, "convert", folder, "-o", file, "--type", "F32")
    error = check(folder, file, vkgraph, llama, is_bert)
    print(f"{name}: {error:.5f}", flush=True)
    assert error < TOLERANCE
    source = {"files": files, "shapes": shapes, "tokenizer": base, "tokenizer_changes": changes}
    return source | {"converted": contents(file)}


def main() -> None:
    torch.set_grad_enabled(False)
    bases = base_tokenizers()
    golden, named = Path(__file__).with_suffix(".json"), sys.argv[3:]
    cases = json.loads(golden.read_text(encoding="utf-8"))["cases"] if named else {}
    with tempfile.TemporaryDirectory() as root:
        tools = sys.argv[1], Path(sys.argv[2])
        cases |= {name: make_case(name, Path(root, name), bases, *tools) for name in named or CASES}

    def lines(entries: dict[str, Json]) -> str:
        compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
        return ",\n".join(f'"{name}":{compact.encode(value)}' for name, value in entries.items())

    text = f'{{"tokenizers":{{\n{lines(bases)}\n}},"cases":{{\n{lines(cases)}\n}}}}\n'
    golden.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
