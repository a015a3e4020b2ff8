"""Writes tokenizer_keys.json: what the keys of a tokenizer do to tokenizer.json's vocabularies.

Usage: tokenizer_keys.py PATH/OF/llama-tokenize

Pre-tokenizers and end tokens come from llama.cpp, and normalizers from `tokenizers`.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from gguf.gguf_writer import GGUFWriter
from tokenizer import (
    LEAD,
    LOWER,
    MARKED,
    OTHER,
    SPACES,
    SUFFIX,
    TEXTS,
    UNSEEN,
    UPPER,
    Json,
    byte_level,
    checksum,
    split,
)
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

GOLDEN = json.loads(Path(__file__).with_name("tokenizer.json").read_text(encoding="utf-8"))

# The families that llama.cpp only approximates get their ids from `tokenizers` instead.
NAMES = """
a.x-4.0 bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell command-r dbrx deepseek-coder
deepseek-llm deepseek-v3 default exaone exaone-moe exaone4 f2llmv2 falcon falcon-h1 falcon3
gigachat glm4 glm5 gpt-2 gpt3-finnish granite-docling granite-embed-multi-97m grok-2 hunyuan
hunyuan-dense hy_v4 jais jina-de jina-es jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-v5-nano
joyai-llm k2-horizon kanana2 kormo laguna lfm2 llada-moe llama-bpe llama-v3 llama3 megrez mellum
mellum2 midm-2.0 minerva-7b minicpm5 minimax-m2 modern-bert phi-2 pixtral poro-chat refact
roberta-bpe seed-coder smaug-bpe smollm solar-open spark2_5 stablelm2 starcoder talkie trillion
ufakzeka viking
""".split()  # noqa: SIM905
# It approximates some more for letters with marks and for wide spaces.
TEXT = "\n".join(text for text in TEXTS + UNSEEN if not re.search("[\u0301\u094d\u3000]", text))
YOUTU = [
    "[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|[一-龥\u3040-ゟ゠-ヿ]+",
    f"{LEAD}{UPPER}*{LOWER}+{SUFFIX}?|{LEAD}{UPPER}+{LOWER}*{SUFFIX}?"
    + rf"|\p{{N}}|{OTHER}[\r\n/]*|{SPACES}",
]

ENDS = """
<eos> <EOT> [EOS] [EOT] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|end|> <|end_of_text|>
<|endoftext|> <|eom_id|> <|eot_id|> <|im_end|> <|fim_pad|> <|repo_name|> <|file_sep|>
<|fim_prefix|> <|im_start|> <think>
""".split()  # noqa: SIM905
END_CASES: list[tuple[list[str], dict[str, int]]] = [
    (["<a>", *ENDS], {"eos": 0}),
    (["<a>", "<b>", "<c>", "<d>", "<e>", "<fim_pad>"], {"eos": 0, "fim_pad": 1, "fim_sep": 3}),
    (["<a>", "<b>", "<c>", "<d>", "<reponame>"], {"eos": 1, "eot": 2, "eom": 3, "fim_pre": 0}),
    (["<|return|>", "<|end|>", "<|call|>"], {"eos": 0, "eot": 1}),
    (["<|flush|>", "<|end|>", "<|calls|>"], {"eos": 0}),
]


def tokenize(model: str, keys: Json, text: str) -> tuple[list[int], str]:
    """The ids and the log of llama-tokenize."""
    with tempfile.TemporaryDirectory() as folder:
        file, prompt = Path(folder, "vocabulary.gguf"), Path(folder, "prompt")
        prompt.write_bytes(text.encode())
        writer = GGUFWriter(file, "llama")
        writer.add_tokenizer_model(model)
        adders: dict[type, Any] = {list: writer.add_array, str: writer.add_string}
        for key, value in keys.items():
            adders.get(type(value), writer.add_uint32)(f"tokenizer.ggml.{key}", value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        options = ["-m", str(file), "-f", str(prompt), "--ids", "--no-bos", "--no-escape", "-v"]
        done = subprocess.run([sys.argv[1], *options], capture_output=True, check=True)
    return json.loads(done.stdout), done.stderr.decode(errors="replace")


def vocabulary(golden: Json) -> Json:
    return {"tokens": golden["tokens"], "token_type": golden["types"]}


def pre_tokenizer_golden(name: str) -> int:
    keys = vocabulary(GOLDEN["byte_level"]) | {"merges": GOLDEN["byte_level"]["merges"]}
    return checksum(tokenize("gpt2", keys | {"pre": name}, TEXT)[0])


def ends_golden(tokens: list[str], roles: dict[str, int]) -> Json:
    keys: Json = {"tokens": tokens, "token_type": [4] * len(tokens), "merges": ["a b"]}
    keys |= {f"{role}_token_id": token for role, token in roles.items()}
    log = tokenize("gpt2", keys | {"pre": "gpt-2"}, tokens[0])[1]
    ends = sorted({int(token) for token in re.findall(r"EOG token += (\d+)", log)})
    assert ends
    return {"tokens": tokens, "roles": roles, "ends": ends}


def normalized_tokenizers() -> Json:
    golden = GOLDEN["byte_level"]
    plain = [token for token, kind in zip(golden["tokens"], golden["types"]) if kind == 1]
    model = {
        "vocab": {token: i for i, token in enumerate(plain)},
        "merges": [merge.split(" ") for merge in golden["merges"]],
    }
    result = {name: byte_level(model, "gpt-2") for name in ("nfc", "lowercase", "space")}
    result["nfc"].normalizer = normalizers.NFC()
    result["lowercase"].normalizer = normalizers.Lowercase()
    result["space"].pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    result["youtu"] = byte_level(model, "gpt-4o")
    result["youtu"].pre_tokenizer = pre_tokenizers.Sequence([*map(split, YOUTU), to_bytes])

    cased = GOLDEN["wordpiece"][1]
    pieces = [
        token if kind == 3 else token[1:] if token.startswith("▁") else "##" + token
        for token, kind in zip(cased["tokens"], cased["types"])
    ]
    for name, lowercase, strip in [
        ("bert without accents", False, True),
        ("bert without capitals", True, False),
        ("uncased bert", True, True),
    ]:
        vocab = {piece: i for i, piece in enumerate(pieces)}
        result[name] = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
        normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip)
        result[name].normalizer = normalizer
        result[name].pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return result


def main() -> None:
    golden = {
        "text": TEXT,
        "pre_tokenizers": {name: pre_tokenizer_golden(name) for name in NAMES},
        "ends": [ends_golden(*case) for case in END_CASES],
        "without_scores": checksum(
            tokenize("llama", vocabulary(GOLDEN["sentencepiece"][0]), TEXT)[0]
        ),
        "normalizers": {
            name: [tokenizer.encode(text).ids for text in TEXTS + UNSEEN + MARKED]
            for name, tokenizer in normalized_tokenizers().items()
        },
    }
    text = json.dumps(golden, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_suffix(".json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
