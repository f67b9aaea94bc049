"""The Triton kernel against PyTorch's, in the interpreter, and compiled for real GPUs."""

from itertools import product

import pytest

from support.gpu import on_gpu
from support.on_gpu import SWEEP
from support.process import fresh

#: By compute capability, the most shared memory that a block may have: V100, T4, A10 and H100.
SHARED = {70: 96 << 10, 75: 64 << 10, 86: 99 << 10, 90: 227 << 10}


def a_step(lengths, counts, group, kv_heads, size, block, dtype, eight_bits=False):
    """The kernel's arguments but for the formula, and the reference's."""
    import torch

    from vllm_hijack.ops.attention import Span, slots_of
    from vllm_hijack.ops.triton_attention import Cache, Prompts

    torch.manual_seed(sum(lengths))
    width = -(-max(lengths) // block)
    tables = torch.randperm(len(lengths) * width).view(len(lengths), width).int()
    spans = [
        Span(n, slots_of(table.tolist(), length, block))
        for table, length, n in zip(tables, lengths, counts or [1] * len(lengths))
    ]
    keys, values = exact = torch.randn(2, tables.numel() * block, kv_heads, size).to(dtype)
    stored, numbers = exact.clone(), None
    if eight_bits:
        stored = (exact / 2).to(torch.float8_e4m3fn)
        keys, values, stored = *(stored.to(dtype) * 2), stored.view(torch.uint8)
        numbers = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()
    new = torch.cat([torch.from_numpy(span.slots[-span.queries :]) for span in spans])
    query = torch.randn(len(new), kv_heads * group + 1, size).to(dtype)[:, :-1]  # a part of qkv
    prompts = None
    if counts:
        stored[:, new] = 0  # they must come from the step's own
        starts = torch.tensor([0, *counts]).cumsum(0).int()
        prompts = Prompts(keys[new], values[new], starts, max(counts))
    k, v = stored.unflatten(1, (-1, block)).permute(0, 1, 3, 4, 2)
    k = k.unflatten(2, (-1, 8)).transpose(3, 4)
    cache = Cache(k.contiguous(), v.contiguous(), tables, numbers, 2.0, 2.0)
    cache = None if counts == lengths else cache
    return (query, torch.tensor(lengths).int(), cache, prompts), (query, keys, values, spans)


def agrees_with_pytorch():
    import torch
    from hypothesis import given, settings
    from hypothesis import strategies as st
    from torch.utils._pytree import tree_map_only

    from vllm_hijack.ops import attention, triton_attention

    @settings(derandomize=True, database=None, deadline=None, max_examples=40)
    @given(
        sizes=st.lists(st.tuples(st.integers(0, 70), st.integers(1, 40)), min_size=1, max_size=2),
        phase=st.sampled_from(["decode", "chunk", "whole"]),
        heads=st.tuples(st.sampled_from([1, 3, 8]), st.integers(1, 2)),
        size=st.sampled_from([64, 80, 256]),
        block=st.sampled_from([8, 16, 32]),
        dtype=st.sampled_from([torch.float32, torch.float16]),
        window=st.none() | st.integers(1, 50),
        cap=st.sampled_from([None, 2.0]),
        flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    )
    def check(sizes, phase, heads, size, block, dtype, window, cap, flags):
        counts = [count for _, count in sizes]
        lengths = counts if phase == "whole" else list(map(sum, sizes))
        shape = (*heads, size, block, dtype, flags[0])
        ours, (q, k, v, spans) = a_step(lengths, None if phase == "decode" else counts, *shape)
        sinks = 3 * torch.randn(q.shape[1]) if flags[1] else None
        tiles = attention.make_tiles(spans, q.device, window)
        expected = attention.attend(q, k, v, tiles, 0.2, window, None, cap, sinks)
        *ours, sinks = tree_map_only(torch.Tensor, torch.Tensor.cuda, (*ours, sinks))
        output = torch.empty(q.shape, dtype=dtype, device="cuda")
        ours[0] = torch.cat([ours[0], ours[0]], 1)[:, : q.shape[1]]
        triton_attention.attend(output, *ours, 0.2, window, cap, sinks, widen=flags[2])
        limit = 1e-4 if dtype == torch.float32 else 5e-3
        torch.testing.assert_close(output.cpu(), expected, atol=limit, rtol=0)
        phases.add(phase)

    phases = set()
    check()
    return phases


def test_it_agrees_with_pytorch():
    assert len(fresh(agrees_with_pytorch, env=on_gpu("off"))) == 3


def shared_memory(cases):
    """Compile each launch ahead of time, which needs no GPU."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from vllm_hijack.ops import triton_attention

    kernel, launches, used = triton_attention._attend, [], {}
    kernel.run = lambda *args, grid, warmup, **options: launches.append((args, options))
    for case in cases:
        card, size, dtype, prefills, eight_bits = case
        shape = (4, 2, size, 16, getattr(torch, dtype), eight_bits)
        given, _ = a_step([9], [3] if prefills else None, *shape)
        triton_attention.attend(given[0], *given, 0.2, 4, 2.0, torch.ones(8), widen=card < 75)
        args, constants = launches.pop()
        options = {"num_stages": constants.pop("num_stages")}
        types = {i: kernel._type_of(kernel._key_of(value)) for i, value in enumerate(args)}
        fixed = {kernel.arg_names.index(name): value for name, value in constants.items()}
        hints = kernel._get_config(*args)  # what a launch finds out, such as alignment
        fixed.update(dict.fromkeys(hints.equal_to_1, 1))
        source = ASTSource(kernel, types, fixed, hints)
        used[case] = triton.compile(source, GPUTarget("cuda", card, 32), options).metadata.shared
    return used


@pytest.mark.slow
def test_it_compiles_within_each_cards_shared_memory(tmp_path):
    # A card, a head size, a dtype, whether it is a prefill, and whether the cache has 8 bits.
    cases = [
        (70, 64, "float16", False, False),
        (75, 256, "float32", False, False),
        (75, 64, "float16", True, True),
        (86, 256, "bfloat16", True, True),
        (90, 128, "bfloat16", False, True),
    ]
    if SWEEP:
        ways = product(SHARED, (64, 96, 128, 256), ("float16", "float32"), *[(False, True)] * 2)
        cases += ways
    used = fresh(shared_memory, cases, env={"TRITON_CACHE_DIR": tmp_path}, timeout=3600)
    assert all(0 < used[case] <= SHARED[case[0]] for case in cases), used
