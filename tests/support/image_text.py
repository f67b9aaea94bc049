"""Tiny checkpoints of transformers' image-text models, each with its own kind of processor."""

import copy
import inspect
import json
import re
import sys
from pathlib import Path

from support import causal_lms, newest
from support.checkpoints import save_random

VOCABULARY = 384
#: It writes IMAGE and VIDEO, for which each model has words of its own.
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
    "{% if p.type == 'image' %}IMAGE{% elif p.type == 'video' %}VIDEO{% else %}{{ p.text }}"
    "{% endif %}{% endfor %}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_QWEN_AREAS = {"size": {"shortest_edge": 56 * 56, "longest_edge": 128 * 128}}
_QWEN = {"image": _QWEN_AREAS, "video": _QWEN_AREAS}
_QWEN3 = {part: {**own, "patch_size": 16} for part, own in _QWEN.items()}
_SQUARE = {"size": {"height": 56, "width": 56}}
_TILES = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}}
#: By model type: settings of the config's parts, of the processor's, and of the processor.
SETTINGS = {
    "qwen2_vl": {**_QWEN, "vision": {"embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": {**_QWEN, "vision": {"fullatt_block_indexes": [1], "window_size": 56}},
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "gemma3": {
        "vision": {"image_size": 56, "patch_size": 7},
        "text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 24},
        "config": {"mm_tokens_per_image": 16},
        "image": _SQUARE,
        "processor": {"image_seq_length": 16},
    },
    "mistral3": {
        "vision": {"image_size": 112, "patch_size": 14},
        "image": {"size": {"longest_edge": 112}, "patch_size": {"height": 14, "width": 14}},
        "processor": {"patch_size": 14, "spatial_merge_size": 2},
    },
    "internvl": {
        "vision": {"image_size": [56, 56], "patch_size": [14, 14]},
        "config": {"image_seq_length": 4},
        "image": {**_SQUARE, "max_patches": 4},
        "processor": {"image_seq_length": 4},
    },
    **{
        name: {
            "vision": {"image_size": 56, "patch_size": 14},
            "image": _TILES,
            "processor": {"image_seq_len": 4},
        }
        for name in ("idefics3", "smolvlm")
    },
}
_TOWER = {"depth": 2, "num_heads": 4, "out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]}
_FRAME = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}


def save(folder, model_type, **changes):
    """`changes` are laid over its entry in `SETTINGS`."""
    import torch
    import transformers

    own = copy.deepcopy(SETTINGS.get(model_type, {}))
    for part, more in changes.items():
        own.setdefault(part, {}).update(more)
    kind = transformers.CONFIG_MAPPING[model_type]
    processor = _processor(Path(folder), kind, own)
    config = _config(kind, processor, own)
    marks = {modality: _mark(processor, config, modality) for modality in ("image", "video")}
    template = _TEMPLATE.replace("IMAGE", marks["image"]).replace("VIDEO", marks["video"])
    processor.chat_template = template
    processor.save_pretrained(folder)
    Path(folder, "marks.json").write_text(json.dumps(marks))
    with torch.device("meta"):
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert count < 1 << 26, f"it has {count} parameters"
    torch.manual_seed(0)
    return save_random(folder, transformers.AutoModelForImageTextToText.from_config(config))


def _processor(folder, config_class, own):
    import transformers

    kind = transformers.PROCESSOR_MAPPING[config_class]
    source = "".join(inspect.getsource(sys.modules[k.__module__]) for k in kind.__mro__[:-3])
    parts = {"tokenizer": _tokenizer(folder, source, getattr(kind, "tokenizer_class", None))}
    takes = inspect.signature(kind).parameters
    for modality in ("image", "video"):
        if f"{modality}_processor" in takes:
            made = _part_class(kind, config_class, modality)
            parts[f"{modality}_processor"] = made(**own.get(modality, {}))
    return kind(**parts, **own.get("processor", {}))


def _part_class(processor_class, config_class, modality):
    import transformers

    named = getattr(processor_class, f"{modality}_processor_class", None)
    if config_class.model_type == "internvl" and modality == "image":  # 4.57 doesn't list it
        named = "GotOcr2ImageProcessor"
    if isinstance(named, str) and not named.startswith("Auto"):
        return getattr(transformers, named)
    found = getattr(transformers, f"{modality.upper()}_PROCESSOR_MAPPING")[config_class]
    if isinstance(found, dict):
        found = [found.get("pil"), found.get("torchvision")]
    return next(filter(None, found[::-1])) if isinstance(found, (list, tuple)) else found


def _tokenizer(folder, source, wanted):
    """Bytes, runs of line breaks, and every special token that the processor's source names."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("Ġ", "a"), ("h", "e")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: place for place, word in enumerate(words)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    written = re.findall(r'"(<[^"{} <>]+>|\[IMG\w*\])"', source)
    named = {
        name: f"<{name}>"
        for name in re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)
        if f'hasattr(tokenizer, "{name}")' not in source and name[:3] not in "bos eos pad unk"
    }
    core.add_special_tokens(["<pad>", "<s>", "</s>", *written, *_FRAME.values(), *named.values()])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>"}
    name = wanted[-1] if isinstance(wanted, tuple) else "PreTrainedTokenizerFast"
    folder.mkdir(parents=True, exist_ok=True)
    core.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": name, "extra_special_tokens": named, **special}
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


def _config(kind, processor, own):
    import transformers

    shrink = (causal_lms if transformers.__version__ < "5" else newest).small_settings
    default = kind(vision_config={}) if getattr(kind(), "vision_config", 0) is None else kind()
    small, tokenizer = shrink(default), processor.tokenizer
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
    text = small.get("text_config", small)
    text.update(ids, vocab_size=VOCABULARY, max_position_embeddings=4096, **own.get("text", {}))
    text["pad_token_id"] = tokenizer.pad_token_id
    if "vocab_size" in small:
        small["vocab_size"] = VOCABULARY
    if "mrope_section" in inspect.getsource(sys.modules[_model_class(kind).__module__]):
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
        if transformers.__version__ < "5":
            text["rope_scaling"] = rope
        else:
            text["rope_parameters"] = {**rope, "rope_theta": 500.0, "partial_rotary_factor": 1.0}
    if "vision_config" in small:
        known = vars(default.vision_config)
        small["vision_config"].update({k: v for k, v in _TOWER.items() if k in known})
        small["vision_config"].update(own.get("vision", {}))
    for key in vars(default):
        if found := re.fullmatch(r"(\w+_token)_(?:id|index)", key):
            word = getattr(tokenizer, found[1], None) or getattr(processor, found[1], None)
            if word := word or _FRAME.get(found[1]):
                small[key] = tokenizer.convert_tokens_to_ids(str(word))
    return kind(**{**small, **own.get("config", {})})


def _model_class(config_class):
    import transformers

    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]


def _mark(processor, config, modality):
    word = str(getattr(processor, f"{modality}_token", "") or "")
    if modality == "image" and config.model_type == "gemma3":
        return processor.boi_token
    return word.join(_FRAME.values()) if hasattr(config, "vision_start_token_id") else word
