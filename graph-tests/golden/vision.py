"""Writes vision/: a tiny seeded model of each family that sees images, and transformers' answers.

Usage: vision.py, with llama.cpp's `conversion` and `gguf` packages on PYTHONPATH

Each folder has the checkpoint or its tower, the model and the projector as llama.cpp's converter
writes them, and what transformers makes of a conversation with two images.
"""

import importlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

Json = dict[str, Any]
# Its annotations refuse the dictionaries that it takes.
tf: Any = transformers

GOLDEN = Path(__file__).resolve().parent / "vision"
WEIGHTS = "model.safetensors"
# As [height, width]. Of the first two there are pixels, and of the others only counts of tokens.
SIZES = [[37, 53], [100, 70], [1, 1], [3, 500], [640, 9], [84, 92], [601, 803], [333, 333]]
SPECIAL = [
    "<pad>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>",
    "<row_1_col_1>", "<row_1_col_2>", "<start_of_image>", "<end_of_image>", "<image_soft_token>",
    "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>", "<|image>", "<image|>",
    "<|image|>",
]  # fmt: skip
ID = {text: 257 + index for index, text in enumerate(SPECIAL)}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ':\\n' }}{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}<end_of_utterance>{% endfor %}a:"
)
MESSAGES = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
    {"role": "assistant", "content": "Noise."},
    {"role": "user", "content": [{"type": "text", "text": "And "}, {"type": "image"}]},
]

TEXT = {
    "vocab_size": 257 + len(SPECIAL), "hidden_size": 16, "intermediate_size": 24, "head_dim": 16,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
    "max_position_embeddings": 1024, "pad_token_id": ID["<pad>"],
    "eos_token_id": ID["<end_of_utterance>"],
}  # fmt: skip
TOWER = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "patch_size": 4,
}  # fmt: skip
SLIDES = {"sliding_window": 80, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_TOWER = {
    "hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": 16, "num_position_embeddings": 25,
}  # fmt: skip
DEEPSTACK = {"depth": 3, "deepstack_visual_indexes": [0, 1], "hidden_size": 8, "num_heads": 1}
QWEN_IDS = {
    "image_token_id": ID["<|image_pad|>"], "video_token_id": ID["<|video_pad|>"],
    "vision_start_token_id": ID["<|vision_start|>"], "vision_end_token_id": ID["<|vision_end|>"],
}  # fmt: skip
QWEN_ROPE = {
    "rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2],
    "mrope_interleaved": True, "partial_rotary_factor": 1.0,
}  # fmt: skip
# The gate and up matrices together are square, so their shape does not tell their layout.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}  # fmt: skip
COLOURS: Json = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}


def cases() -> dict[str, tuple[Any, Any, str]]:
    """Each family's configuration, its image processor, and what its template writes."""
    idefics3 = tf.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=TOWER | {"image_size": 16},
        image_token_id=ID["<image>"],
        pad_token_id=ID["<pad>"],
    )
    tiles: Json = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
    gemma3 = tf.Gemma3Config(
        text_config=TEXT | {"query_pre_attn_scalar": 16, "sliding_window": 12},
        vision_config=TOWER | {"image_size": 24, "vision_use_head": False},
        mm_tokens_per_image=9,
        image_token_index=ID["<image_soft_token>"],
    )
    square = {"size": {"height": 24, "width": 24}, "image_seq_length": 9}
    qwen3vl = tf.Qwen3VLConfig(
        text_config=TEXT | {"rope_parameters": QWEN_ROPE, "num_hidden_layers": 3},
        vision_config=QWEN_TOWER | DEEPSTACK,
        **QWEN_IDS,
    )
    qwen3vlmoe = tf.Qwen3VLMoeConfig(
        text_config=TEXT | EXPERTS | {"rope_parameters": QWEN_ROPE},
        vision_config=QWEN_TOWER | {"deepstack_visual_indexes": [0], "depth": 1},
        **QWEN_IDS,
    )
    qwen35 = tf.Qwen3_5Config(
        text_config=TEXT | DELTA_NET | {"rope_parameters": QWEN_ROPE},
        vision_config=QWEN_TOWER,
        **QWEN_IDS,
    )
    qwen = tf.Qwen2VLImageProcessorPil(
        patch_size=4, size={"shortest_edge": 64 * 64, "longest_edge": 4096 * 64}, **COLOURS
    )

    def gemma4(text: Json, tower: Json) -> tuple[Any, Any, str]:
        text = TEXT | SLIDES | {"global_head_dim": 32, "vocab_size_per_layer_input": 274} | text
        tower = TOWER | {"head_dim": 8, "position_embedding_size": 216} | tower
        config = tf.Gemma4Config(
            text_config=text, vision_config=tower, image_token_id=ID["<|image|>"]
        )
        return config, tf.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70), "<|image|>"

    return {
        "idefics3": (idefics3, Idefics3ImageProcessorPil(**tiles, **COLOURS), "<image>"),
        "gemma3": (gemma3, tf.Gemma3ImageProcessorPil(**square, **COLOURS), "<start_of_image>"),
        "qwen3vl": (qwen3vl, qwen, QWEN_MARKER),
        "qwen3vlmoe": (qwen3vlmoe, qwen, QWEN_MARKER),
        "qwen35": (qwen35, qwen, QWEN_MARKER),
        # As the small models are, and as the large ones are.
        "gemma4-small": gemma4(
            {"hidden_size_per_layer_input": 4},
            {"use_clipped_linears": True, "num_key_value_heads": 2},
        ),
        "gemma4-large": gemma4(
            {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            {"standardize": True, "num_key_value_heads": 1},
        ),
    }


def tokenizer(marker: str) -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: index for index, text in enumerate([*alphabet, "ĊĊ"])}
    inner = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.add_special_tokens(SPECIAL)
    roles = {"boi_token": SPECIAL[7], "eoi_token": SPECIAL[8], "image_token": SPECIAL[9]}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<end_of_utterance>",
        extra_special_tokens=roles,
        chat_template=TEMPLATE.replace("MARKER", marker),
    )


def seeded(config: Any) -> Any:
    """Its values are exact in bf16 and in f16."""
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            tensor.fill_(1.5 if name.endswith("_max") else -1.25)
        else:
            is_gain = tensor.dim() == 1 and name.endswith(("weight", "scalar", "scale"))
            is_shifted = is_gain and not tensor.any()
            tensor.copy_(torch.randint(-24, 25, tensor.shape) / 64 + (is_gain and not is_shifted))
    return model


def inputs(name: str, processor: Any, words: Any, messages: list[Any], images: list[Any]) -> Any:
    text = words.apply_chat_template(messages, tokenize=False)
    if name == "idefics3":
        whole = tf.Idefics3Processor(processor, words, image_seq_len=4)
        return whole(text=text, images=images, return_tensors="pt")
    if name == "gemma3":
        whole = tf.Gemma3Processor(processor, words, image_seq_length=9)
        given = whole(text=text, images=images, return_tensors="pt")
        return {**given, "token_type_ids": (given["input_ids"] == ID[SPECIAL[9]]).long()}
    # The whole processors of the others need torchvision, for videos.
    given = dict(processor(images, return_tensors="pt"))
    if name.startswith("qwen"):
        marker = "<|image_pad|>"
        runs = [marker * int(grid.prod() // 4) for grid in given["image_grid_thw"]]
    else:
        marker, counts = "<|image|>", given.pop("num_soft_tokens_per_image")
        runs = [f"<|image>{marker * int(count)}<image|>" for count in counts]
    text = "".join(a + b for a, b in zip(text.split(marker), [*runs, ""], strict=True))
    ids = torch.tensor([words.encode(text)])
    return given | {"input_ids": ids, "mm_token_type_ids": (ids == ID[marker]).long()}


def vectors(model: Any, given: Json) -> Any:
    keys = ["pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids"]
    out = model.model.get_image_features(**{key: given[key] for key in keys if key in given})
    rows = torch.cat([part.reshape(-1, 16) for part in out.pooler_output])
    deep = getattr(out, "deepstack_features", None) or []
    return torch.cat([rows, *(torch.cat(list(part)).reshape(-1, 16) for part in deep)], -1)


def convert(checkpoint: Path, out: Path, mmproj: bool) -> None:
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    architecture = json.loads((checkpoint / "config.json").read_text())["architectures"][0]
    if architecture.startswith("Idefics3") and not mmproj:
        architecture = "LlamaForCausalLM"
    kind = gguf.LlamaFileType.ALL_F32 if mmproj else gguf.LlamaFileType.MOSTLY_F16
    converter = conversion.get_model_class(architecture, mmproj)
    converter.no_mtp = True
    model = converter(checkpoint, kind, out, model_name="m")
    # It knows only published vocabularies.
    model.get_vocab_base_pre = lambda _: "gpt-2"
    model.set_vocab = getattr(model, "_set_vocab_gpt2", None)
    model.write()


def main() -> None:
    shutil.rmtree(GOLDEN, ignore_errors=True)
    GOLDEN.mkdir()
    noise = np.random.default_rng(0)
    images = [Image.fromarray(noise.integers(0, 2, (*size, 3), np.uint8) * 255) for size in SIZES]
    images[0].save(GOLDEN / "first.png", optimize=True)
    images[1].save(GOLDEN / "second.png", optimize=True)
    for name, (config, processor, marker) in cases().items():
        folder, model, words = GOLDEN / name, seeded(config), tokenizer(marker)
        folder.mkdir()
        given = inputs(name, processor, words, MESSAGES, images[:2])
        alone = [inputs(name, processor, words, MESSAGES[:1], [image]) for image in images]
        with torch.no_grad():
            answer = model.generate(
                **given, max_new_tokens=3, min_new_tokens=3, do_sample=False,
                output_logits=True, return_dict_in_generate=True,
            )  # fmt: skip
            expected = {
                "ids": answer.sequences[0].int(),
                "logprobs": torch.cat(answer.logits).log_softmax(-1),
                "vectors": vectors(model, given),
                "sizes": torch.tensor(SIZES).int(),
                "lengths": torch.tensor([it["input_ids"].numel() for it in alone]).int(),
            }
        save_file(expected, folder / "answers.safetensors")

        with tempfile.TemporaryDirectory() as temporary:
            checkpoint = Path(temporary)
            for part in [model.bfloat16(), processor, words]:
                part.save_pretrained(checkpoint)
            tensors = load_file(checkpoint / WEIGHTS)
            # As in the published checkpoints, which are all that llama.cpp knows.
            if name == "gemma3":
                old = "vision_tower.vision_model."
                tensors = {key.replace("vision_tower.", old): it for key, it in tensors.items()}
            elif name == "qwen3vlmoe":
                experts = {k: it for k, it in model.state_dict().items() if ".experts." in k}
                tensors |= {key: it.mT.contiguous() for key, it in experts.items()}
            save_file(tensors, checkpoint / WEIGHTS)
            convert(checkpoint, folder / "model.gguf", mmproj=False)
            convert(checkpoint, folder / "mmproj.gguf", mmproj=True)
            files = ["config.json", "preprocessor_config.json"]
            if name in ("idefics3", "gemma3", "qwen3vl", "qwen3vlmoe"):
                files.append("tokenizer.json")
                shutil.copy(checkpoint / "chat_template.jinja", folder)
            else:
                tensors = {key: it for key, it in tensors.items() if "vis" in key}
            save_file(tensors, folder / WEIGHTS)
            for file in files:
                (folder / file).write_text(json.dumps(json.loads((checkpoint / file).read_text())))


if __name__ == "__main__":
    main()
