"""Writes tokenizer.json: small vocabularies, and what other libraries make of texts with them.

Ids come from `tokenizers` and `sentencepiece`, and chat prompts from `transformers`.
"""

import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

Json = dict[str, Any]

TEXTS = [
    "",
    " ",
    "Hello world",
    " Hello  world!   ",
    "3333+777",
    "In 2024,  12345678 cost $1,000.50 (½ of ٣٣٣٣)",
    "I'm sure they'LL say it's Bob'S, you'd've 'thought'",
    "camelCaseWord HTTPServer snake_case a/b//c;\n/d",
    "one\ntwo\n\n  three \r\n\r\n\tfour\t\t five.\n\n \n",
    "if (x) {\n    y += 1;\n}\n",
    "naïve café, cafe\u0301 ΟΔΟΣ Привет",
    "no\u00a0\u00a0break\u3000\u3000wide\u200bzero\x00nul",
    "你好，世界！こんにちは abc漢字 안녕하세요",
    "नमस्ते दुनिया สวัสดี",
    "🦀🚀 👩‍👩‍👧 ok",
]
# Not trained on, so that their characters span tokens or are unknown.
UNSEEN = ["龘靐 🫠𝔘", "x" * 101 + " worlds"]
MARKED = ["<|im_start|>user\n<think> Hello</think><|im_end|> <|im_end", "<s> Hello<s>"]
CONTROL = ["<s>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>"]
USER_DEFINED = ["<think>", "</think>"]
RUNS = {"A": 43_000, " ": 131_072, "\n": 50_000, "7": 50_000}

SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
OTHER = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def split(*alternatives: str) -> Any:
    return pre.Split(Regex("|".join(alternatives)), "isolated")


def families() -> dict[str, list[Any]]:
    gpt2 = pre.ByteLevel(add_prefix_space=False)
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    digits = pre.Digits(individual_digits=True)
    word, other = LEAD + r"\p{L}+", OTHER + r"[\r\n]*"
    cased = [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]
    llama3 = split(SUFFIX, word, r"\p{N}{1,3}", other, SPACES)
    with_marks = [LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"]
    with_suffix = [f"{pattern}{SUFFIX}?" for pattern in cased]
    coder = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]
    v3 = [
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ]
    no_han = [it.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for it in with_suffix]
    return {
        "gpt-2": [gpt2],
        "olmo": [gpt2],
        "smollm": [digits, gpt2],
        "llama-bpe": [llama3, to_bytes],
        "dbrx": [llama3, to_bytes],
        "qwen2": [split(SUFFIX, word, r"\p{N}", other, SPACES), to_bytes],
        "qwen35": [split(SUFFIX, *with_marks, SPACES), to_bytes],
        "gpt-4o": [
            split(*with_suffix, r"\p{N}{1,3}", OTHER + r"[\r\n/]*", SPACES),
            to_bytes,
        ],
        "tekken": [split(*cased, r"\p{N}", OTHER + r"[\r\n/]*", SPACES), to_bytes],
        "kimi-k2": [split(r"\p{Han}+", *no_han, r"\p{N}{1,3}", other, SPACES), to_bytes],
        "deepseek-coder": [*map(split, coder), digits, to_bytes],
        "deepseek-v3": [
            split(r"\p{N}{1,3}"),
            split("[一-龥\u3040-ゟ゠-ヿ]+"),
            split(*v3, SPACES),
            to_bytes,
        ],
    }


def train_byte_level() -> Json:
    """Merges that cross word boundaries, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=pre.ByteLevel.alphabet(), max_token_length=9
    )
    tokenizer.train_from_iterator([*TEXTS, *(c * 16 for c in RUNS)], trainer)
    model: Json = json.loads(tokenizer.to_str())["model"]
    # No merge leads here: only families that look up whole words find it.
    model["vocab"]["Ġworlds"] = len(model["vocab"])
    return model


def byte_level(model: Json, family: str) -> Any:
    whole_words = family in ("llama-bpe", "gpt-4o", "tekken", "kimi-k2")
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, ignore_merges=whole_words))
    tokenizer.pre_tokenizer = pre.Sequence(families()[family])
    if family in ("olmo", "qwen2", "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in USER_DEFINED])
    return tokenizer


def tokens_of(tokenizer: Any) -> list[str]:
    return [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]


def checksum(ids: list[int]) -> int:
    return sum(position * token for position, token in enumerate(ids, start=1))


def byte_level_golden(model: Json) -> Json:
    ids: Json = {}
    runs: Json = {}
    for family in families():
        tokenizer = byte_level(model, family)
        ids[family] = [tokenizer.encode(text).ids for text in TEXTS + UNSEEN + MARKED]
        runs[family] = [
            [c, count, checksum(tokenizer.encode(c * count + "x").ids)]
            for c, count in RUNS.items()
        ]
    assert len({json.dumps(one) for one in ids.values()}) == len(ids)
    tokenizer = byte_level(model, "gpt-2")
    tokenizer.encode_special_tokens = True
    tokens = tokens_of(tokenizer)
    return {
        "tokens": tokens,
        "types": [3 if t in CONTROL else 4 if t in USER_DEFINED else 1 for t in tokens],
        "merges": [" ".join(pair) for pair in model["merges"]],
        "ids": ids,
        "plain_ids": [tokenizer.encode(text).ids for text in TEXTS + UNSEEN + MARKED],
        "runs": runs,
    }


def sentencepiece_golden(*, byte_fallback: bool, space_prefix: bool) -> Json:
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, *(c * 16 for c in RUNS)]),
        model_writer=file,
        model_type="bpe",
        vocab_size=250 + 256 * byte_fallback,
        byte_fallback=byte_fallback,
        add_dummy_prefix=space_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    every = range(model.get_piece_size())
    kinds = {2: model.is_unknown, 3: model.is_control, 6: model.is_byte}
    return {
        "tokens": [model.id_to_piece(i) for i in every],
        "types": [next((k for k in kinds if kinds[k](i)), 1) for i in every],
        "scores": [model.get_score(i) for i in every],
        "space_prefix": space_prefix,
        "ids": [model.encode(text) for text in TEXTS + UNSEEN + MARKED],
        "runs": [[c, n, checksum(model.encode(c * n + "x"))] for c, n in RUNS.items()],
    }


def wordpiece_golden(*, lowercase: bool) -> Json:
    control = ["[UNK]", "[CLS]", "[SEP]"]
    normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    # The library's trainer gives another vocabulary on each run.
    words = normalizer.normalize_str(" ".join(TEXTS)).split()
    pieces = {word[:3] for word in words} | {"##" + word[3:6] for word in words}
    pieces |= {mark + c for c in "".join(words) + "x" for mark in ("", "##")}
    vocab = {token: i for i, token in enumerate(control + sorted(pieces - {"##"}))}
    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    return {
        "tokens": [
            t if t in control else t[2:] if t.startswith("##") else "▁" + t
            for t in vocab
        ],
        "types": [3 if token in control else 1 for token in vocab],
        "ids": [tokenizer.encode(text).ids for text in TEXTS + UNSEEN + MARKED],
    }


TEMPLATES = [
    # Turns, with blocks that trim_blocks and lstrip_blocks act on.
    """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'assistant' %}
<|im_start|>assistant
{% generation %}{{ message.content.split('</think>')[-1].lstrip('\\n') }}{%- endgeneration -%}
{{ eos_token }}
    {% else %}
<|im_start|>{{ message['role'] + '\\n' + message['content'] | trim }}<|im_end|>
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\r\n{% endif %}
""",
    # Markers that the template assembles.
    "{% for m in messages[1:] %}{{ '<|' + m.role + '|>' ~ m.content }}{% endfor %}",
    # Python's idioms.
    """{%- set ns = namespace(last=-1) %}
{%- for m in messages[::-1] %}
  {%- if not m.content.startswith(('Hi', '<')) %}{% continue %}{% endif %}
  {%- set ns.last = messages | length - loop.index %}{% break %}
{%- endfor %}
{{ ns.last }} {{ messages[-1].content.split() | join('_') }} {{ messages[0].get('name', 'none') }}
{% set text = messages[1].content %}
{{ text[:text.find('!')] }}|{{ text[text.rfind(' '):] }}|{{ text.rsplit(' ', 1)[0] }}
{{ text.removeprefix(' ').removesuffix('x').upper() }} {{ text | length }} {{ text[-3:] }}
{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='role') | list }}
{% for key, value in messages[0].items() %}{{ key.title() }}={{ value }};{% endfor %}
{{ tools is none }} {{ tools is iterable }} {{ text is sequence }} {{ missing | length }}
{{ tools }} {{ 7 // 2 }} {{ 7 / 2 }} {{ '%s-%d' | format('a', 1) }} {{ '{}!'.format(1) }}
{{ messages | string }} {{ ["it's", none, 1e-7] }}
{{ messages[0] }} {{ messages[0].tool_calls is defined }} {{ strftime_now('%d %b %Y') | length }}
""",
    # JSON.
    """{% set v = {'z': [1, 2.0, 1e-7, 1e20, none, true, []], 'a': {}, 'm': messages[1:]} %}
{{ v | tojson }}
{{ v | tojson(indent=2) }}
{{ v | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
{{ enable_thinking | tojson }}
""",
]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hi 世界 🦀! Is 1 < 2 & 'a' > \"b\"?\n"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."},
    {"role": "user", "content": "\n\nand  3333+777 <think>"},
]


def chat_golden(model: Json) -> Json:
    tokenizer = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=byte_level(model, "qwen2"),
        bos_token="<s>",
        eos_token="<|im_end|>",
    )
    cases = []
    for template in TEMPLATES:
        settings: Json = {
            "chat_template": template,
            "add_generation_prompt": True,
            "enable_thinking": False,
            "return_dict": False,
        }
        text = tokenizer.apply_chat_template(MESSAGES, tokenize=False, **settings)
        ids = tokenizer.apply_chat_template(MESSAGES, **settings)
        cases.append({"template": template, "text": text, "ids": ids})
    return {"messages": MESSAGES, "cases": cases}


def main() -> None:
    model = train_byte_level()
    golden = {
        "texts": TEXTS + UNSEEN + MARKED,
        "byte_level": byte_level_golden(model),
        "sentencepiece": [
            sentencepiece_golden(byte_fallback=True, space_prefix=True),
            sentencepiece_golden(byte_fallback=False, space_prefix=False),
        ],
        "wordpiece": [wordpiece_golden(lowercase=case) for case in (True, False)],
        "chat": chat_golden(model),
    }
    text = json.dumps(golden, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_suffix(".json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
