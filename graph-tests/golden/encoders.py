"""Writes encoders.json: tiny embedders and rerankers with seeded weights, the embeddings and scores
that transformers gives for them, and the ids of a Unigram tokenizer.
"""

import io
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import nomic_experts
import sentencepiece
import torch
import transformers
from checkpoints import POOLING, SIZES, Json, patched, seeded
from definitions import GOLDEN, rounded
from safetensors.numpy import load_file, save_file
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

TEXT = "The rain in Spain doesn't stay: 3333+777 größe,  plainly! They stay in the rain in Spain"
QUERY = "rain in Spain?"
DOCUMENTS = [TEXT, "", "they stay plainly", "33 + 33: the rain!"]
ODD_TEXTS = [
    *("", " ", "  the   rain ", "the\train\r\nin\u2028Spain\u00a0", "▁the▁▁rain▁", "\0a\u0001in"),
    *("ﬁn ｔｈｅ ①", "gro\u0308ße o\u0308\u0301 ｔ\u0301", "雨 雨雨 rain雨雨in 👩‍👩‍👧", "가 \u1100\u1161"),
    *("the</s><s> rain <mask> in<unk>", "ininininin" * 3, "3333333 333", TEXT),
]
RULES = {"ﬁ": "fi", "ｔ": "t", "ｈ": "h", "ｅ": "e", "①": "3", "o\u0308": "ö", "\u1100\u1161": "가"}
RULES |= {"\u0001": "", "\u00a0": " ", "\t": " "}
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def bases(full: float, sliding: float) -> Json:
    kinds = {"full_attention": full, "sliding_attention": sliding}
    ropes = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in kinds.items()}
    return {"rope_parameters": ropes}


XLM = {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
IDS = {f"{role}_token_id": n for role, n in [("pad", 0), ("bos", 1), ("eos", 2), ("cls", 1)]}
MODERN = IDS | bases(500.0, 50.0) | {"sep_token_id": 2, "local_attention": 8}
MODERN |= {"num_hidden_layers": 4}
GEMMA = bases(1e5, 100.0) | {"use_bidirectional_attention": True, "sliding_window": 8}
GEMMA |= {"head_dim": 32, "query_pre_attn_scalar": 32, "num_key_value_heads": 2}
GEMMA |= {"num_hidden_layers": 6}
MODERN_MEAN = {"classifier_pooling": "mean", "classifier_bias": True, "hidden_activation": "silu"}
MODERN_MEAN |= {"num_labels": 1}
QWEN3 = {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512}
EMBEDS, CLASSIFIES, GENERATES = "", "ForSequenceClassification", "ForCausalLM"
# Each is a model type, its head, a tokenizer and settings.
CASES: dict[str, tuple[str, str, str, Json]] = {
    "xlm-roberta": ("xlm-roberta", EMBEDS, "unigram", XLM),
    "nomic-bert": ("nomic_bert", EMBEDS, "words", {}),
    "nomic-bert-moe": ("nomic_bert", EMBEDS, "unigram", nomic_experts.CONFIG),
    "modern-bert": ("modernbert", EMBEDS, "modern", MODERN),
    "gemma-embedding": ("gemma3_text", EMBEDS, "pieces", GEMMA),
    "bert-ranker": ("bert", CLASSIFIES, "words", {"num_labels": 1}),
    "bert-two-labels": ("bert", CLASSIFIES, "words", {"num_labels": 2}),
    "xlm-roberta-ranker": ("xlm-roberta", CLASSIFIES, "unigram", XLM | {"num_labels": 1}),
    "modern-bert-ranker": ("modernbert", CLASSIFIES, "modern", MODERN | {"num_labels": 1}),
    "modern-bert-mean": ("modernbert", CLASSIFIES, "modern", MODERN | MODERN_MEAN),
    "qwen3-reranker": ("qwen3", GENERATES, "qwen3", QWEN3 | {"tie_word_embeddings": True}),
}


def unigram() -> Json:
    """XLM-RoBERTa's steps, with a character map of a few rules."""

    def codes(text: str) -> str:
        return " ".join(f"{ord(character):X}" for character in text)

    with tempfile.NamedTemporaryFile("w") as rules:
        rules.writelines(f"{codes(old)}\t{codes(new)}\n" for old, new in RULES.items())
        rules.flush()
        trained = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([TEXT, QUERY, *DOCUMENTS, "fin 가"]),
            model_writer=trained,
            vocab_size=60,
            hard_vocab_limit=False,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    schema: Any = sentencepiece_model_pb2
    proto = schema.ModelProto.FromString(trained.getvalue())
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(text, 0.0) for text in special] + [(p.piece, p.score) for p in proto.pieces[3:]]
    tokenizer = Tokenizer(models.Unigram(pieces, 3, False))
    tokenizer.add_special_tokens([*special, "<mask>"])
    tokenizer.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    result: Json = json.loads(tokenizer.to_str())
    return result


def own_tokenizers() -> dict[str, Json]:
    """Those that checkpoints.json does not have."""
    plain = json.dumps(patched(GOLDEN["tokenizers"]["bytes"], {"/normalizer": {"type": "NFC"}}))
    modern = Tokenizer.from_str(plain.replace('"<s>"', '"[CLS]"').replace('"</s>"', '"[SEP]"'))
    modern.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    changes = GOLDEN["cases"]["qwen3"]["tokenizer_changes"]
    definition = patched(GOLDEN["tokenizers"]["bytes"], changes)
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {"yes": len(vocabulary), "no": len(vocabulary) + 1}
    qwen3 = Tokenizer.from_str(json.dumps(definition))
    qwen3.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    qwen3.add_tokens(["<think>", "</think>"])
    others = {"modern": modern, "qwen3": qwen3}
    return {"unigram": unigram()} | {name: json.loads(it.to_str()) for name, it in others.items()}


def save(folder: Path, name: str, tokenizers: dict[str, Json]) -> tuple[Any, Json]:
    """Writes a checkpoint. Returns its model, and what the tests need to write it again."""
    model_type, head, tokenizer, settings = CASES[name]
    auto: Any = getattr(transformers, f"AutoModel{head}")
    files: Json
    weights, has_experts = folder / "model.safetensors", settings is nomic_experts.CONFIG
    if has_experts:
        folder.mkdir(exist_ok=True)
        shapes, files = nomic_experts.shapes(), {"config.json": settings}
    else:
        config = transformers.AutoConfig.for_model(model_type, vocab_size=384, **SIZES | settings)
        auto.from_config(config).save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        shapes = {key: list(tensor.shape) for key, tensor in sorted(load_file(weights).items())}
        files = {"config.json": json.loads((folder / "config.json").read_text())}
    save_file(seeded(shapes), weights, {"format": "pt"})
    files |= POOLING if head == EMBEDS else {}
    definition = (GOLDEN["tokenizers"] | tokenizers)[tokenizer]
    for path, value in (files | {"tokenizer.json": definition}).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(json.dumps(value))
    if has_experts:
        model: Any = partial(nomic_experts.run, seeded(shapes))
    else:
        model = auto.from_pretrained(folder, attn_implementation="eager")
    return model, {"files": files, "shapes": shapes, "tokenizer": tokenizer}


def answers(name: str, model: Any, tokenizer: Tokenizer) -> Json:
    model_type, head, _, _ = CASES[name]
    if head == EMBEDS:
        ids = tokenizer.encode(TEXT).ids
        mean = model(torch.tensor([ids])).last_hidden_state[0].mean(0)
        return {"tokens": ids, "embedding": rounded(mean / mean.norm())}
    pairs, scores = [], []
    for document in DOCUMENTS:
        if head == GENERATES:
            pair = tokenizer.encode(QWEN3_PROMPT.format(QUERY, document))
            labels = [tokenizer.token_to_id(label) for label in ("no", "yes")]
            logits = model(torch.tensor([pair.ids])).logits[0, -1, labels]
        else:
            pair = tokenizer.encode(QUERY, document)
            types = {"token_type_ids": torch.tensor([pair.type_ids])}
            logits = model(torch.tensor([pair.ids]), **types if model_type == "bert" else {})[0][0]
        pairs.append(pair.ids)
        scores.append(logits[1] - logits[0] if len(logits) == 2 else logits[0])
    return {"pairs": pairs, "scores": rounded(scores)}


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizers, cases = own_tokenizers(), {}
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            model, source = save(Path(folder), name, tokenizers)
            tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
            cases[name] = source | answers(name, model, tokenizer)
    ids = []
    for steps in [slice(None), slice(1, None)]:
        definition = patched(tokenizers["unigram"], {})
        kept = definition["pre_tokenizer"]["pretokenizers"][steps]
        definition["pre_tokenizer"]["pretokenizers"] = kept
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        ids.append([tokenizer.encode(text).ids for text in ODD_TEXTS])
    golden = {
        "text": TEXT,
        "query": QUERY,
        "documents": DOCUMENTS,
        "unigram": {"texts": ODD_TEXTS, "ids": ids[0], "ids_with_all_spaces": ids[1]},
        "tokenizers": tokenizers,
        "cases": cases,
    }
    text = json.dumps(golden, ensure_ascii=False, separators=(",", ":"))
    Path(__file__).with_suffix(".json").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
