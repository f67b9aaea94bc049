"""Quantise with each format's own tool. These run in that tool's Python, with no vllm_hijack.

Each writes `folder/quantised`, and returns the weights as the tool itself reads them back.
"""

import shutil
from pathlib import Path
from unittest import mock

import torch

from support.native import variant


def _samples(vocabulary):
    torch.manual_seed(0)
    return torch.randint(3, vocabulary, (16, 64)).tolist()


def _tokenizer(vocabulary):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    own = Tokenizer(models.WordLevel({str(n): n for n in range(vocabulary)}, "0"))
    own.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=own, pad_token="0", eos_token="2")


def _with_tokenizer(source, folder):
    own = shutil.copytree(source, folder / "source")
    _tokenizer(256).save_pretrained(own)
    return str(own)


def with_llm_compressor(source, folder, scheme, gptq=None):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    model, target = AutoModelForCausalLM.from_pretrained(source), folder / "quantised"
    settings = {"targets": "Linear", "scheme": scheme, "ignore": ["lm_head", "re:.*gate$"]}
    recipe = GPTQModifier(**settings, **gptq) if gptq else QuantizationModifier(**settings)
    ids = _samples(256)
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * 64] * len(ids)})
    oneshot(model=model, processor=_tokenizer(256), dataset=data, recipe=recipe)
    model.save_pretrained(target, save_compressed=True)
    opened = CompressedTensorsConfig(run_compressed=False)
    return AutoModelForCausalLM.from_pretrained(target, quantization_config=opened).state_dict()


@mock.patch("os.cpu_count", mock.Mock(return_value=4))  # it won't start on fewer than three cores
def with_gptqmodel(source, folder, settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    config, target = QuantizeConfig(**settings, offload_to_disk=False), str(folder / "quantised")
    model = GPTQModel.load(_with_tokenizer(source, folder), config, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * 64} for ids in _samples(256)])
    model.save(target)
    loaded = GPTQModel.load(target, backend="torch", device="cpu", dtype=torch.float16).model
    weights = loaded.state_dict()
    for name, layer in loaded.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()  # so that no product is rounded
            weights[f"{name}.weight"] = layer.dequantize_weight().T
    return weights


def with_autoawq(source, folder):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32, device_map="cpu")
    settings = {"w_bit": 4, "q_group_size": 128, "zero_point": True, "version": "GEMM"}
    model.quantize(_tokenizer(256), settings, calib_data=_samples(256), max_calib_seq_len=64)
    model.save_quantized(str(folder / "quantised"))
    weights = model.model.state_dict()
    for name, own in model.model.named_modules():
        if hasattr(own, "qweight"):
            parts = own.qweight, own.qzeros, own.scales.float()
            weights[f"{name}.weight"] = dequantize_gemm(*parts, 4, 128).T
    return weights


def write_all(source, root, cases):
    """By case, the quantised checkpoint's folder and the plain one's."""
    made = {}
    for name, (tool, *arguments) in cases.items():
        folder = Path(root, name)
        weights = globals()[tool](source, folder, *arguments)
        meant = variant(folder / "meant", source, lambda old: {k: weights[k].float() for k in old})  # noqa: B023
        made[name] = str(folder / "quantised"), meant
    return made
