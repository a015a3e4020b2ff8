"""Compares vkgraph's embeddings, scores and Unigram ids with those of others, and writes nothing.

Usage: compare_encoders.py VKGRAPH real
       compare_encoders.py VKGRAPH peer LLAMA_SERVER [CASE...]

`real` downloads two models, and asks transformers and `tokenizers`. `peer` converts the checkpoints
of encoders.py with vkgraph and with llama.cpp's `conversion` package, which must be on PYTHONPATH,
and runs each file in both programs.
"""

import importlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
import unicodedata
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import encoders
import numpy as np
import torch
import transformers
from checkpoints import SIZES, Json, run
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

Post = Callable[[str, Json], Any]

SENTENCES = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Wie viele Menschen wohnen in Berlin? Größenordnung genügt.",
    "柏林有多少人口？ ベルリンの人口はﾄﾞﾉｸﾗｲですか。",
    "Сколько людей живёт в Берлине? Πόσοι άνθρωποι ζουν στο Βερολίνο;",
    "كم عدد سكان برلين؟ כמה אנשים גרים בברלין?",
    "बर्लिन में कितने लोग रहते हैं? เบอร์ลินมีประชากรเท่าไร",
    "베를린에는 몇 명이 살고 있나요? Có bao nhiêu người sống ở Berlin? 👩‍👩‍👧",
]


@contextmanager
def served(*command: object) -> Iterator[Post]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    base, quiet = f"http://127.0.0.1:{port}", subprocess.DEVNULL
    server = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=quiet, stderr=quiet)

    def post(path: str, body: Json) -> Any:
        with urllib.request.urlopen(base + path, json.dumps(body).encode()) as reply:
            return json.load(reply)

    try:
        while server.poll() is None:
            try:
                urllib.request.urlopen(f"{base}/health").close()
                break
            except OSError:
                time.sleep(0.2)
        yield post
    finally:
        server.terminate()
        server.wait()


def scores(post: Post, query: str, documents: list[str], **more: Any) -> list[float]:
    results = post("/v1/rerank", {"query": query, "documents": documents} | more)["results"]
    return [it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])]


def embeddings(post: Post, texts: list[Any]) -> list[list[float]]:
    return [it["embedding"] for it in post("/v1/embeddings", {"input": texts})["data"]]


def distance(actual: Any, expected: Any) -> str:
    return f"{np.abs(np.array(actual) - np.asarray(expected)).max():.1e}"


def odd_texts(vocabulary: list[str]) -> list[str]:
    """Sentences in each normal form, every character of planes 0 and 1, and random mixtures."""
    forms: list[Any] = ["NFC", "NFD", "NFKD"]
    texts = [unicodedata.normalize(form, text) for form in forms for text in SENTENCES]
    signs = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    texts += ["".join(signs[start : start + 128]) for start in range(0, len(signs), 128)]
    marks = [sign for sign in signs if unicodedata.category(sign)[0] == "M"]
    spaces = [sign for sign in signs if sign.isspace()] + list("▁\u200b\u200d\ufeff\0")
    draw = random.Random(0)
    kinds = [vocabulary, vocabulary, signs[:0x3100], signs, marks, spaces, ["<s>", "<mask>", " "]]
    texts += ["".join(draw.choice(draw.choice(kinds)) for _ in range(20)) for _ in range(3000)]
    return texts + encoders.ODD_TEXTS


def real(vkgraph: str, root: Path) -> None:
    def converted(name: str) -> tuple[str, Any]:
        folder = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
        run(vkgraph, "convert", folder, "-o", root / "real.gguf", "--type", "F32")
        return folder, served(vkgraph, "serve", root / "real.gguf", "--device", "cpu", "-c", 128)

    auto: Any = transformers
    folder, server = converted("cross-encoder/ms-marco-MiniLM-L6-v2")
    query, documents = SENTENCES[0], [*SENTENCES[1:], "Berlin is known for its museums."]
    encode = auto.AutoTokenizer.from_pretrained(folder)
    pairs = encode([query] * len(documents), documents, padding=True, return_tensors="pt")
    logits = auto.AutoModelForSequenceClassification.from_pretrained(folder)(**pairs).logits[:, 0]
    with server as post:
        print(logits, "off by", distance(scores(post, query, documents, raw_scores=True), logits))

    folder, server = converted("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_truncation()
    model = auto.AutoModel.from_pretrained(folder)
    means = [model(torch.tensor([tokenizer.encode(it).ids]))[0][0].mean(0) for it in SENTENCES]
    texts = odd_texts(sorted(tokenizer.get_vocab()))
    with server as post:
        print("off by", distance(embeddings(post, SENTENCES), [it / it.norm() for it in means]))
        ours = [post("/tokenize", {"content": text})["tokens"] for text in texts]
    theirs = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    wrong = [text for text, a, b in zip(texts, ours, theirs, strict=True) if a != b]
    print(f"{len(wrong)} of {len(texts)} texts have other ids:", ascii(wrong[:5]))


def convert_with_peer(folder: Path, name: str, file: Path) -> None:
    conversion = importlib.import_module("conversion")
    config = json.loads((folder / "config.json").read_text())
    pre = {"modern": "modern-bert", "qwen3": "qwen2"}.get(encoders.CASES[name][2], "default")
    # It knows a pre-tokenizer by a hash of its ids, and only those of real models.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: pre
    # It also needs settings that the published checkpoints have.
    if name == "nomic-bert":
        config |= {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_fraction": 1.0}
        off = "causal qkv_proj_bias mlp_fc1_bias mlp_fc2_bias prenorm rotary_emb_interleaved"
        config |= dict.fromkeys(off.split(), False) | {"rotary_emb_scale_base": None}
    elif name == "nomic-bert-moe":
        # It reads the settings through transformers, which would fill these in with its defaults.
        config |= SIZES | {"num_hidden_layers": config["n_layer"], "head_dim": 16}
        config |= {"layer_norm_eps": 1e-5, "rope_theta": config["rotary_emb_base"]}
    elif config["model_type"] == "modernbert":
        config["layer_norm_eps"] = config["norm_eps"]
    elif config["model_type"] == "gemma3_text":
        definition = json.loads((folder / "tokenizer.json").read_text())
        config["vocab_size"] = len(definition["model"]["vocab"]) + len(definition["added_tokens"])
    (folder / "config.json").write_text(json.dumps(config))
    roles = {"bos": "[CLS]", "eos": "[SEP]", "sep": "[SEP]", "unk": "[UNK]"}
    if encoders.CASES[name][2] in ("unigram", "pieces"):
        roles = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>"}
    known = (folder / "tokenizer.json").read_text()
    settings: Json = {f"{role}_token": it for role, it in roles.items() if f'"{it}"' in known}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True}
    settings["clean_up_tokenization_spaces"] = True
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    all_f32 = importlib.import_module("gguf").LlamaFileType.ALL_F32
    conversion.get_model_class(config["architectures"][0])(folder, all_f32, file).write()


def peer(vkgraph: str, root: Path, llama_server: str, *names: str) -> None:
    """Prints how far each program is from transformers on each file."""
    tokenizers = encoders.own_tokenizers()
    for name in names or encoders.CASES:
        folder = root / name
        model, _ = encoders.save(folder, name, tokenizers)
        expected = encoders.answers(name, model, Tokenizer.from_file(f"{folder}/tokenizer.json"))
        files = [root / f"{name}-{maker}.gguf" for maker in ("vkgraph", "llama.cpp")]
        run(vkgraph, "convert", folder, "-o", files[0], "--type", "F32")
        convert_with_peer(folder, name, files[1])
        task = "--embeddings" if "embedding" in expected else "--reranking"
        for file in files:
            ours = [vkgraph, "serve", file, "--device", "cpu", "--cache-type", "f32"]
            for command in (ours, [llama_server, "-m", file, task, "-t", 1, "-fa", "off"]):
                with served(*command) as post:
                    try:
                        error = compare(post, name, expected, command is ours)
                    except urllib.error.URLError as refusal:
                        error = str(refusal)
                print(f"{file.name} in {Path(str(command[0])).name}: {error}", flush=True)


def compare(post: Post, name: str, expected: Json, is_ours: bool) -> str:
    if "embedding" in expected:
        return distance(embeddings(post, [expected["tokens"]])[0], expected["embedding"])
    found = np.array(scores(post, encoders.QUERY, encoders.DOCUMENTS))
    are_chances = is_ours or name.startswith("qwen3")
    return distance(np.log(found / (1 - found)) if are_chances else found, expected["scores"])


def main() -> None:
    torch.set_grad_enabled(False)
    vkgraph, mode, *rest = sys.argv[1:]
    with tempfile.TemporaryDirectory() as root:
        if mode == "real":
            real(vkgraph, Path(root))
        else:
            peer(vkgraph, Path(root), *rest)


if __name__ == "__main__":
    main()
