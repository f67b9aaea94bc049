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
_PINS = [[56, 112], [112, 56]]
_ANY_SIZE = {"size": {"shortest_edge": 56}, "crop_size": 56, "image_grid_pinpoints": _PINS}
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
    # The rest are for the sweep alone.
    "aria": {"vision": {"image_size": 490, "patch_size": 14}, "image": {"max_image_size": 490}},
    "aya_vision": {
        "vision": {"patch_size": 14},
        "image": _SQUARE,
        "processor": {"img_size": 56},
        "words": {"image_token_index": "<|IMG_PATCH|>"},
    },
    "ernie4_5_vl_moe": {
        "text": {"moe_intermediate_size": [32, 32]},
        "video": {"draw_on_frames": False},
    },
    **{
        name: {
            "image": {"max_soft_tokens": 70},
            "text": {"vocab_size_per_layer_input": VOCABULARY, "sliding_window": 24, **more},
        }
        for name, more in {
            "gemma4": {},
            "gemma4_unified": {"use_bidirectional_attention": "vision"},
        }.items()
    },
    "hunyuan_vl": {"vision": {"text_hidden_size": 64}},
    "janus": {
        "vision": {"projection_dim": 64},
        "config": {"vq_config": {"base_channels": 32, "channel_multiplier": [1]}},
    },
    "kimi_k25": {"config": {"projection_hidden_size": 64}},
    "llama4": {
        "vision": {
            "intermediate_size": 256,
            **dict.fromkeys(("projector_input_dim", "projector_output_dim"), 64),
            "vision_output_dim": 64,
        },
        "image": _SQUARE,
        "words": {"image_token_index": "<|patch|>"},
    },
    **{
        name: {"config": {"image_grid_pinpoints": _PINS}, "image": _ANY_SIZE}
        for name in ("llava_next", "llava_next_video")
    },
    "mllama": {
        "vision": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
        "text": {"cross_attention_layers": [1]},
        "image": _SQUARE,
    },
    "step3p7": {"vision": {"image_size": 728, "patch_size": 14}, "text": {"sliding_window": 8}},
    "video_llava": {"vision": {"patch_size": 14}},
}
SETTINGS.update(dict.fromkeys(("lighton_ocr", "mistral_large4"), SETTINGS["mistral3"]))

_TOWER = {"depth": 2, "num_heads": 4, "out_hidden_size": 64, "deepstack_visual_indexes": [0, 1]}
_USUAL = ("bos", "eos", "pad", "unk", "add")
#: Model types that have no processor of their own, and whose they take.
_LIKE = {
    "qwen3_vl_moe": "qwen3_vl",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "cosmos3_omni": "qwen3_vl",
    "fast_vlm": "llava",
}
_FRAME = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}


def save(folder, model_type, **changes):
    """`changes` are laid over its entry in `SETTINGS`."""
    import torch
    import transformers

    own = copy.deepcopy(SETTINGS.get(model_type, {}))
    for part, more in changes.items():
        own.setdefault(part, {}).update(more)
    kind = transformers.CONFIG_MAPPING[model_type]
    like = transformers.CONFIG_MAPPING[_LIKE.get(model_type, model_type)]
    processor = _processor(Path(folder), like, own)
    config = _config(kind, processor, own)
    if getattr(processor, "patch_size", 0) is None:  # LLaVA's must be told of the tower
        processor.patch_size = config.vision_config.patch_size
        processor.num_additional_image_tokens = 1
        processor.vision_feature_select_strategy = "default"
    marks = {modality: _mark(processor, config, modality) for modality in ("image", "video")}
    template = _TEMPLATE.replace("IMAGE", marks["image"]).replace("VIDEO", marks["video"])
    processor.chat_template = template
    processor.save_pretrained(folder)
    Path(folder, "marks.json").write_text(json.dumps(marks))
    with torch.device("meta"):
        count = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    assert count < 1 << 26, f"it has {count} parameters"
    torch.manual_seed(0)
    return save_random(folder, transformers.AutoModelForImageTextToText.from_config(config).float())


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
    for name in takes.keys() & {"feature_extractor", "audio_processor"}:
        parts[name] = transformers.FEATURE_EXTRACTOR_MAPPING[config_class]()
    parts.update({name: parts["tokenizer"] for name in takes if name.endswith("_tokenizer")})
    parts.pop("audio_tokenizer", None)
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
        for name in re.findall(r'tokenizer(?:\.|, ")(\w+_token)(?:_id)?\b', source)
        if f'hasattr(tokenizer, "{name}")' not in source and name[:3] not in _USUAL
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
    if getattr(default.get_text_config(), "sliding_window", None) is None:
        text.pop("sliding_window", None)  # transformers' cache would take it, and its mask not
    text.update(ids, vocab_size=VOCABULARY, max_position_embeddings=4096, **own.get("text", {}))
    text["pad_token_id"] = min(tokenizer.pad_token_id, VOCABULARY - 1)
    if "vocab_size" in small:
        small["vocab_size"] = VOCABULARY
    code = inspect.getsource(sys.modules[_model_class(kind).__module__])
    if "mrope_section" in code or kind.model_type == "glm46v":
        text.update({"head_dim": 16} if "head_dim" in text else {})
        text.update({"partial_rotary_factor": 1.0} if "glm" in kind.model_type else {})
        rope = {"rope_type": "default", "mrope_section": [3, 3, 2]}
        if transformers.__version__ < "5":
            text["rope_scaling"] = text.get("rope_scaling") or rope
        else:
            text["rope_parameters"] = {**rope, "rope_theta": 500.0, "partial_rotary_factor": 1.0}
    if "vision_config" in small:
        known = vars(default.vision_config)
        small["vision_config"].update({k: v for k, v in _TOWER.items() if k in known})
        small["vision_config"].pop("window_size", None)
        small["vision_config"].update(_geometry(processor.image_processor, known))
        small["vision_config"].update(own.get("vision", {}))
    for key in vars(default):
        if found := re.fullmatch(r"(\w+_token)_(?:id|index)", key):
            word = getattr(tokenizer, found[1], None) or getattr(processor, found[1], None)
            framing = re.sub("^(image|video)_", "vision_", found[1])
            if word := word or _FRAME.get(framing):
                small[key] = tokenizer.convert_tokens_to_ids(str(word))
    for key, word in own.get("words", {}).items():
        small[key] = tokenizer.convert_tokens_to_ids(word)
    return kind(**{**small, **own.get("config", {})})


def _geometry(images, known):
    """The tower's settings that must agree with the image processor's."""
    found = {key: getattr(images, key, None) for key in ("patch_size", "temporal_patch_size")}
    crops = getattr(images, "do_center_crop", False)
    size = getattr(images, "crop_size" if crops else "size", None)
    found["image_size"] = size.get("height") if hasattr(size, "get") else None
    return {key: n for key, n in found.items() if type(n) is type(known.get(key)) is int}


def _model_class(config_class):
    import transformers

    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]


def _mark(processor, config, modality):
    word = str(getattr(processor, f"{modality}_token", "") or "")
    if modality == "image" and config.model_type == "gemma3":
        return processor.boi_token
    ends = [getattr(processor, f"{modality}_{end}_token", None) for end in ("start", "end")]
    if config.model_type == "hunyuan_vl" and all(ends):
        return word.join(ends)
    for kind in ("vision", modality):
        ids = [getattr(config, f"{kind}_{end}_token_id", None) for end in ("start", "end")]
        if None not in ids and word:
            return word.join(processor.tokenizer.convert_ids_to_tokens(ids))
    return word
