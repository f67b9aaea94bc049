"""Compile the Triton kernels ahead of time, which needs no GPU. This runs in a child."""

import re
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from vllm_hijack.ops.quantised import Form, Packed, Quantised, Scaling
from vllm_hijack.ops.triton import attention, grouped, launch, qkv, quantised, rowwise

#: The most shared memory that a block may have. Any other target is held to the least of late.
SHARED = {70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 90: 227 << 10, 100: 227 << 10}
SHARED["gfx942"], _OTHERS = 64 << 10, 99 << 10
_ints = partial(torch.empty, dtype=torch.int32, device="meta")
_longs = partial(torch.empty, dtype=torch.long, device="meta")


def newest():
    """The last target that Triton's own assembler lists."""
    programs = Path(triton.__file__).parent.glob("backends/nvidia/bin/ptxas*")
    helps = "".join(subprocess.check_output([own, "--help"], text=True) for own in programs)
    return max(map(int, re.findall(r"sm_(\d+)", helps)))


def _attention(new, size, prefills, everything=False, layout="plain"):
    query, lengths, tables = new(2, 8, size), _ints(2), _ints(2, 512)
    cache = attention.Cache(new(4, 16, 2, size), new(4, 16, 2, size), tables)
    prompts = attention.Prompts(_ints(3), 2) if prefills else None
    if layout != "plain":
        kind = {"dtype": torch.uint8} if layout == "bytes" else {}
        pages = new(4, 2, size // 8, 16, 8, **kind), new(4, 2, size, 16, **kind)
        cache = attention.Cache(*pages, tables, new(256, dtype=torch.float32) if kind else None)
        prompts = prompts and prompts._replace(keys=new(2, 2, size), values=new(2, 2, size))
    formula = (4096, new(8, dtype=torch.float32), 2.0, new(8)) if everything else ()
    attention.attend(query, query, lengths, cache, prompts, 0.2, *formula)


def _qkv(new, fused):
    norms = (rowwise.Norm(new(128), 1e-6),) * 2
    more = (qkv.Rotary(_longs(3), new(9, 128), True), norms) if fused else ()
    qkv.prepare(*new(3, 6144).split([4096, 1024, 1024], 1), new(2, 4, 16, 8, 128), _longs(3), *more)


def _experts(new, tokens, clamps):
    matrices, clamped = (new(8, 1024, 2880), new(8, 2880, 512)), None
    if clamps:
        matrices = new(8, 2880, 1024).mT, new(8, 512, 2880).mT
        clamped = grouped.Clamped(new(8, 1024), new(8, 2880), 1.702, 7.0)
    weights = new(tokens, 2, dtype=torch.float32)
    grouped.mix(new(tokens, 2880), *matrices, weights, _ints(tokens, 2), clamped)


def _adapters(new, tokens):
    low, groups = new(tokens, 16, dtype=torch.float32), grouped.Groups(_longs(tokens), _longs(3))
    grouped.add_products_(low, new(tokens, 4096), new(2, 16, 4096), groups)
    grouped.add_products_(new(tokens, 4096), low, new(2, 4096, 16), groups)


def _quantised(new, tokens, form):
    low, high = (
        new(8, 32 * bits, 16, 4, dtype=torch.uint8) if bits else None for bits in form.planes
    )
    scales, fine = new(8, 8, 16), None if form.fp8 else new(8, 8, 16, dtype=torch.int8)
    scaling, order = Scaling(scales, fine, scales if form.table else None, fine), _ints(1024)
    part = Packed(form, 128, 1024, 128, low, high, scaling, order if form.table else None)
    quantised.multiply(new(tokens, 1024), Quantised([part]), new(128))


def _cases(everything):
    """Each kernel in its forms that take the most shared memory, or in many more."""
    yield "decode", partial(_attention, size=128, prefills=False)
    yield "prefill", partial(_attention, size=128, prefills=True)
    yield "prefill 256", partial(_attention, size=256, prefills=True, everything=True)
    yield "decode 576", partial(_attention, size=576, prefills=False, everything=True)
    yield "xformers", partial(_attention, size=64, prefills=True, everything=True, layout="bytes")
    yield "qkv", partial(_qkv, fused=True)
    yield "norm", lambda new: rowwise.rms_norm(rowwise.Norm(new(5376), 1e-6), *[new(3, 5376)] * 2)
    yield "gate", lambda new: rowwise.gate(new(3, 2048), "gelu")
    yield "experts", partial(_experts, tokens=512, clamps=False)
    yield "gpt-oss", partial(_experts, tokens=1, clamps=True)
    yield "adapters", partial(_adapters, tokens=1)
    yield "5 bits", partial(_quantised, tokens=512, form=Form(5, 16))
    yield "a table", partial(_quantised, tokens=1, form=Form(4, 8, tuple(range(16))))
    yield "fp8", partial(_quantised, tokens=1, form=Form(8, fp8=True))
    if everything:
        yield "cache write", partial(_qkv, fused=False)
        yield "gpt-oss prefill", partial(_experts, tokens=512, clamps=True)
        yield "adapters prefill", partial(_adapters, tokens=512)
        for size, layout in ((64, "plain"), (256, "plain"), (576, "plain"), (256, "xformers")):
            for prefills in (False, True):
                case = partial(_attention, size=size, prefills=prefills, layout=layout)
                yield f"{size} {layout} {prefills}", case


def shared_memory(targets, dtypes=(), everything=False):
    """By target, dtype, case and kernel: the shared memory that it takes, and the target's limit.

    Triton's own launcher specialises each kernel, for a driver that only names the target.
    """
    used, launched, run = {}, [], JITFunction.run

    def compile_only(self, *args, warmup, **options):
        launched.append((self.__name__, run(self, *args, warmup=True, **options).metadata.shared))

    JITFunction.run = compile_only
    for index, target in enumerate(newest() if own == "newest" else own for own in targets):
        on_amd, limit = isinstance(target, str), SHARED.get(target, _OTHERS)
        _become(index, GPUTarget("hip" if on_amd else "cuda", target, 64 if on_amd else 32), limit)
        for dtype in dtypes or ["float16" if target in (70, 75) else "bfloat16"]:
            new = partial(torch.empty, dtype=getattr(torch, dtype), device="meta")
            for name, case in _cases(everything):
                launched.clear()
                case(new)
                for number, (kernel, size) in enumerate(launched):
                    used[target, dtype, name, number, kernel] = size, limit
    return used


def _become(index, target, shared):
    named = {"device": index, "stream": 0, "target": target}
    asked = {f"get_current_{name}": lambda *_, own=own: own for name, own in named.items()}
    driver.set_active(SimpleNamespace(**asked))
    major, minor = divmod(target.arch, 10) if target.backend == "cuda" else (9, 4)
    card = {"major": major, "minor": minor, "multi_processor_count": 100}
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(
        shared_memory_per_block_optin=shared, **card
    )
    launch.card_of.cache_clear()


def assert_they_fit(targets, everything=False):
    dtypes = ("float16", "float32") if everything else ()
    used = shared_memory(targets, dtypes, everything)
    modules = (attention, grouped, qkv, quantised, rowwise)
    kernels = {n for m in modules for n, own in vars(m).items() if isinstance(own, JITFunction)}
    assert {key[-1] for key in used} == kernels - {"_turn"}  # which is a part of another
    assert max(size for size, _ in used.values()) > 0
    assert not (over := {key: own for key, own in used.items() if own[0] > own[1]}), over
    print("compiled for", *dict.fromkeys(key[0] for key in used))
