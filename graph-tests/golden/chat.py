"""Writes chat.json: what other programs make of templates, conversations and logits.

    python chat.py PATH/TO/libllama.so

Texts come from Jinja2 as transformers sets it up. The layouts of names, and the probabilities that
samplers leave, come from llama.cpp.
"""

import ctypes
import json
import math
import sys
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

EXPRESSIONS = [
    "'x' ~ ['a'] ~ {'k': none} ~ true ~ none ~ missing",
    "1e-7 ~ ' ' ~ 1e16 ~ ' ' ~ 1e15 ~ ' ' ~ 0.0001 ~ ' ' ~ -0.0 ~ ' ' ~ 1.5e300",
    "[1e308 * 10, -1e308 * 10, 1e308 * 10 * 0]",
    "[1e308 * 10, 1e-7, {1: 2, none: 3, 0.5: true}] | tojson",
    "{1: 'a', none: [true], 'k': (1,)}",
    "(1, 'a') ~ () ~ (1, 2, 3)[1:] ~ ((1,) + (2,)) ~ ((1, 2) | list)",
    "1, 'a'",
    "[missing]",
    r"""['it\'s', 'a"b', 'a\'"b', 'é\u00a0\u200b\x7f\n\\', 'e\u0301😀']""",
    "{'a': 1e-7}.items() ~ {'a': 1}.keys() ~ {'a': [1]}.values()",
    "{'b': 1, 'a': 2} | items | list ~ {'b': 1, 'a': 2} | dictsort",
    "[['a'], 1e-7, none, {'k': 'v'}] | join(['-'])",
    "[{'n': ['a']}, {'n': 1e-7}] | join(', ', attribute='n')",
    "[['a'], 1e-7] | map('string') | join",
    "['a'] | upper ~ 1e-7 | upper ~ ['A'] | lower ~ ['a'] | trim ~ {'a': 1} | capitalize",
    "['a'] | replace('a', 1e-7) ~ ['a'] | safe ~ 1e-7 | string",
    "['<a/>', '\"'] | escape",
    "'<' + ('>' | safe) + \"'\"",
    "{'b': ['x'], 'a': 1e-7} | pprint",
    "'%s %s %r %d%% %.2f %5s|' | format(['a'], 1e-7, 'b', 2.7, 0.5, none)",
    "'%s' % ['a'] ~ '%s-%s' % (1e-7, true) ~ '%(k)s' % {'k': ['v']} ~ '%s' % 'x'",
    "'{} {} {!r} {{}}'.format(['a'], 1e-7, 'b') ~ '{0[k]}{n:>8}{1:.1f}'.format({'k': 1}, 2.0, n='x')",
    "[-7 % 3, 7 % -3, -7.5 % 2, 1 + true, 1 + 0.5, 5 - 2 + 1, 'a' + 1 ~ 2]",
]

# Each shows one habit of real templates.
TEMPLATES = [
    # Everything, in its order.
    "{{ messages | tojson }}{{ tools | tojson(indent=2) }}",
    # Python's notation, and what is null or missing.
    """{% for m in messages %}
{{ m.role }}: {{ m.content }} {{ m.content is none }} {{ 'tool_calls' in m }} {{ m.name }}
{% for call in m.tool_calls or [] %}
{{ call.id ~ call.function.name ~ call.function.arguments }}
{% endfor %}
{% endfor %}
{{ tools }}""",
    # Arguments one by one, listed content, and both keys of reasoning.
    """{% for m in messages %}
{{ m.reasoning_content or m.thinking }}{{ m.tool_call_id }}
{% if m.content is string %}{{ m.content }}{% else %}
{{ (m.content or []) | map(attribute='text') | join('|') }}{% endif %}
{% for call in m.tool_calls or [] if call.function.arguments is mapping %}
{% for key, value in call.function.arguments | items %}
<{{ key }}>{{ value | tojson if value is mapping else value | string }}
{% endfor %}
{% endfor %}
{% endfor %}""",
]

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"minimum": 1e-7}}}
TOOLS: list[Any] = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Köln's", "days": 0.30000000000000004, "more": {"z": [None], "a": True}}
MESSAGES: list[Json] = [
    {"content": [{"type": "text", "text": "Rain"}, {"type": "text", "text": "?"}], "role": "user"},
    {
        "role": "assistant",
        "content": None,
        "thinking": "Ask.",
        "tool_calls": [
            {"function": {"name": "weather", "arguments": ARGUMENTS}, "id": "a", "index": 0},
            {"id": "b", "function": {"name": "weather", "arguments": '{"city":"Ulm"}'}},
        ],
    },
    {"role": "tool", "tool_call_id": "a", "name": "weather", "content": "Wet"},
    {"role": "assistant", "reasoning_content": "So.", "tool_calls": [], "prefix": True},
]

NAMES = ["chatml", "deepseek3", "falcon3", "gemma", "granite", "llama2", "llama2-sys", "llama3"]
NAMES += [f"mistral-{version}" for version in ("v1", "v3", "v3-tekken", "v7", "v7-tekken")]
NAMES += ["phi3", "phi4", "zephyr"]
TURNS = [("system", " S "), ("user", " # "), ("assistant", " A "), ("user", "@")]

LOGITS = [round(3 - 1.3 * math.log(1 + 7 * token % 12), 2) for token in range(12)]
RECENT = [0, 7, 11]
# Keys under `general.sampling`.
SAMPLING: list[Json] = [
    {"sequence": "top_p;min_p;temperature", "top_p": 0.9, "min_p": 0.1, "temp": 2},
    {"sequence": "temperature;top_p;top_k", "top_k": 8, "top_p": 0.7, "temp": 2},
    {"sequence": "top_k;temperature;penalties", "top_k": 5, "temp": 0.7, "penalty_repeat": 3},
    {"sequence": "penalties;min_p", "min_p": 0.3, "penalty_repeat": 3},
    {"sequence": "top_k;xtc", "top_k": 6, "xtc_probability": 1, "xtc_threshold": 0.1},
    {"mirostat": 1, "mirostat_tau": 1.2, "temp": 0.9},
    {"mirostat": 2, "mirostat_tau": 2.2, "temp": 0.9},
]


class Candidate(ctypes.Structure):
    _fields_ = [("id", ctypes.c_int32), ("logit", ctypes.c_float), ("p", ctypes.c_float)]


class Candidates(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.POINTER(Candidate)),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    ]


def probabilities(llama: ctypes.CDLL, keys: Json) -> list[float]:
    def real(key: str) -> ctypes.c_float:
        return ctypes.c_float(keys.get(key, 0))

    one, count, zero = ctypes.c_size_t(1), len(LOGITS), ctypes.c_float(0)
    stages: dict[str, tuple[Any, ...]] = {
        "penalties": ("penalties", count, 64, real("penalty_repeat"), zero, zero),
        "top_k": ("top_k", keys.get("top_k")),
        "top_p": ("top_p", real("top_p"), one),
        "min_p": ("min_p", real("min_p"), one),
        "xtc": ("xtc", real("xtc_probability"), real("xtc_threshold"), one, 1),
        "temperature": ("temp", real("temp")),
        "1": ("mirostat", count, 1, real("mirostat_tau"), zero, 100),
        "2": ("mirostat_v2", 1, real("mirostat_tau"), zero),
    }
    data = (Candidate * count)(*(Candidate(token, logit, 0) for token, logit in enumerate(LOGITS)))
    left = Candidates(data, count, -1, False)
    for stage in keys.get("sequence", f"temperature;{keys.get('mirostat')}").split(";"):
        name, arguments = stages[stage][0], stages[stage][1:]
        start = getattr(llama, f"llama_sampler_init_{name}")
        start.restype = ctypes.c_void_p
        sampler = ctypes.c_void_p(start(*arguments))
        for token in RECENT:
            llama.llama_sampler_accept(sampler, token)
        llama.llama_sampler_apply(sampler, ctypes.byref(left))
    weights = {kept.id: math.exp(kept.logit) for kept in left.data[: left.size]}
    return [round(weights.get(token, 0) / sum(weights.values()), 4) for token in range(count)]


def render(template: str) -> str:
    conversations: list[Any] = [MESSAGES]
    return str(render_jinja_template(conversations, tools=TOOLS, chat_template=template)[0][0])


def lay_out(llama: ctypes.CDLL, name: str, turns: list[tuple[str, str]]) -> str:
    texts = [text.encode() for turn in turns for text in turn]
    messages, buffer = (ctypes.c_char_p * len(texts))(*texts), ctypes.create_string_buffer(4096)
    count = ctypes.c_size_t(len(turns))
    length = llama.llama_chat_apply_template(name.encode(), messages, count, True, buffer, 4096)
    return buffer.raw[:length].decode()


def main() -> None:
    llama = ctypes.CDLL(sys.argv[1])
    templates = ["{{ " + expression + " }}" for expression in EXPRESSIONS] + TEMPLATES
    golden = {
        "messages": MESSAGES,
        "tools": TOOLS,
        "texts": {template: render(template) for template in templates},
        "turns": TURNS,
        "names": {name: [lay_out(llama, name, TURNS[skip:]) for skip in (0, 1)] for name in NAMES},
        "logits": LOGITS,
        "recent": RECENT,
        "sampling": [[keys, probabilities(llama, keys)] for keys in SAMPLING],
    }
    text = json.dumps(golden, ensure_ascii=False, indent=1)
    Path(__file__).with_suffix(".json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
