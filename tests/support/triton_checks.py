"""Each Triton kernel against PyTorch, on seeded random cases. These run in a child.

The same checks run in the interpreter, on the simulated GPU, and in the bundle for a real one.
"""

import random

import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from support.levels import random_matrix
from vllm_hijack.ops import attention, lora, moe, rotary
from vllm_hijack.ops.triton import attention as paged
from vllm_hijack.ops.triton import grouped, qkv, rowwise
from vllm_hijack.ops.triton.quantised import multiply

#: Of a result near 1, against PyTorch's in float32.
_LIMITS = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_FLAG = st.booleans()
CHECKS = {}


class Bench:
    """Makes a case's tensors on the host, and runs a kernel on copies of them on the device."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.limit = device, getattr(torch, dtype), _LIMITS[dtype]

    def random(self, *shape, scale=1):
        return (torch.randn(shape) * scale).to(self.dtype)

    def moved(self, *things):
        return tree_map_only(torch.Tensor, self._copy, things)

    def _copy(self, tensor):
        """With the same strides, and NaN between its rows."""
        size = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
        whole = torch.full((size,), torch.nan if tensor.is_floating_point() else 0).to(tensor.dtype)
        whole.as_strided(tensor.shape, tensor.stride()).copy_(tensor)
        return whole.to(self.device).as_strided(tensor.shape, tensor.stride())

    def assert_close(self, result, expected):
        limits = {"atol": self.limit, "rtol": self.limit}
        torch.testing.assert_close(result.cpu().float(), expected.float(), **limits)


def checks(*examples, **strategies):
    """Register a property. It gets a `Bench`, and values from these strategies."""

    def register(function):
        def run(device, dtypes, count):
            @settings(
                derandomize=True,
                database=None,
                deadline=None,
                max_examples=count,
                phases=[Phase.explicit, Phase.generate],  # on a GPU, each case is compiled anew
                suppress_health_check=list(HealthCheck),
            )
            @given(dtype=st.sampled_from(dtypes), case=st.fixed_dictionaries(strategies))
            def check(dtype, case):
                torch.manual_seed(len(ran))
                function(Bench(device, dtype), **case)
                ran.append(case)

            ran = []
            for case in examples:
                check = example(dtype=dtypes[-1], case=case)(check)
            check()
            return len(ran)

        CHECKS[function.__name__] = run
        return function

    return register


def _attends(bench, lengths, counts, heads, size, block, formula, layout="plain"):
    """`counts` are each sequence's queries. With none, it is a decode."""
    (group, kv_heads), width = heads, -(-max(lengths) // block)
    tables = torch.randperm(len(lengths) * width).view(len(lengths), width).int()
    spans = [
        attention.Span(n, attention.slots_of(table.tolist(), length, block))
        for table, length, n in zip(tables, lengths, counts or [1] * len(lengths))
    ]
    exact, numbers = bench.random(2, tables.numel() * block, kv_heads, size), None
    stored = torch.full_like(exact, torch.nan)  # as another request may have left it
    used = torch.cat([torch.from_numpy(span.slots) for span in spans])
    stored[:, used] = exact[:, used]
    if layout == "bytes":
        stored = (exact / 2).to(torch.float8_e4m3fn)
        exact, stored = stored.to(bench.dtype) * 2, stored.view(torch.uint8)
        numbers = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn).float()
    new = torch.cat([torch.from_numpy(span.slots[-span.queries :]) for span in spans])
    query = bench.random(len(new), kv_heads * group + 1, size)[:, :-1]  # a part of qkv
    prompts = counts and paged.Prompts(torch.tensor([0, *counts]).cumsum(0).int(), max(counts))
    if counts and layout != "plain":
        stored[:, new] = 0  # they must come from the step's own
        prompts = prompts._replace(keys=exact[0, new], values=exact[1, new])
    k, v = stored = stored.unflatten(1, (-1, block))
    if layout != "plain":
        k, v = stored.permute(0, 1, 3, 4, 2)
        k = k.unflatten(2, (-1, 8)).transpose(3, 4)
    cache = paged.Cache(k.contiguous(), v.contiguous(), tables, numbers, 2.0, 2.0)
    if layout != "plain" and counts == lengths:
        cache = None

    scale, window, alibi, cap, sinks = formula
    slopes = torch.rand(query.shape[1]) / 4 if alibi else None
    sinks = bench.random(query.shape[1], scale=3) if sinks else None
    formula = scale * size**-0.5, window, slopes, cap, sinks
    tiles = attention.make_tiles(spans, query.device, window)
    expected = attention.attend(query.float(), *exact, tiles, *formula)
    output = torch.empty(query.shape, dtype=bench.dtype, device=bench.device)
    paged.attend(output, *bench.moved(query, torch.tensor(lengths).int(), cache, prompts, *formula))
    bench.assert_close(output, expected)


def _formulas(window):
    scales, caps = st.sampled_from([1, 0.3, 2]), st.sampled_from([None, 2.0])
    return st.tuples(scales, st.none() | st.integers(1, window), _FLAG, caps, _FLAG)


_SHAPES = {
    "heads": st.tuples(st.sampled_from([1, 3, 8, 17]), st.integers(1, 2)),
    "size": st.sampled_from([128, 6, 40, 64, 80, 256, 300]),
    "block": st.sampled_from([16, 8, 32]),
}
_CHUNKS = st.lists(st.tuples(st.integers(0, 70), st.integers(1, 30)), min_size=1, max_size=2)
_LLAMA = {"heads": (4, 2), "size": 128, "block": 16}


@checks(
    {**_LLAMA, "lengths": [2100, 1], "formula": (1, None, False, None, True)},
    {**_LLAMA, "lengths": [900], "formula": (1, 600, True, 2.0, False), "size": 300},
    lengths=st.lists(st.integers(1, 40) | st.integers(500, 700), min_size=1, max_size=3),
    formula=_formulas(600),
    **_SHAPES,
)
def decode(bench, lengths, **case):
    _attends(bench, lengths, None, **case)


@checks(
    {**_LLAMA, "chunks": [(0, 150), (100, 1), (33, 20)], "formula": (1, None, False, None, False)},
    chunks=_CHUNKS,
    formula=_formulas(50),
    **_SHAPES,
)
def prefill(bench, chunks, **case):
    _attends(bench, list(map(sum, chunks)), [count for _, count in chunks], **case)


@checks(
    chunks=_CHUNKS,
    phase=st.sampled_from(["decode", "chunk", "whole"]),
    layout=st.sampled_from(["xformers", "bytes"]),
    formula=_formulas(50),
    **{**_SHAPES, "size": st.sampled_from([64, 80, 256])},
)
def xformers_layout(bench, chunks, phase, **case):
    counts = [count for _, count in chunks]
    lengths = counts if phase == "whole" else list(map(sum, chunks))
    _attends(bench, lengths, None if phase == "decode" else counts, **case)


def _normed(x, norm):
    x = x.float()
    factor = (x.square().mean(-1, True) + norm.epsilon).rsqrt()
    return x * factor * (norm.weight.float() + norm.offset)


@checks(
    tokens=st.integers(1, 20),
    heads=_SHAPES["heads"],
    size=_SHAPES["size"],
    turned=st.sampled_from([1, 0.5, 0]),
    neox=_FLAG,
    offset=st.sampled_from([None, 0, 1]),
)
def packed_qkv(bench, tokens, heads, size, turned, neox, offset):
    (group, kv_heads), width = heads, int(size * turned) // 2 * 2
    packed = bench.random(tokens, (group + 2) * kv_heads * size)
    parts = packed.split([group * kv_heads * size, kv_heads * size, kv_heads * size], 1)
    slots, cache = torch.randperm(33)[:tokens] - 1, bench.random(2, 4, 8, kv_heads, size)
    slots[::5] = -1
    angles = torch.rand(50, width // 2) * 6
    table = torch.cat((angles.cos(), angles.sin()), 1).to(bench.dtype)
    turn = qkv.Rotary(torch.randint(50, (tokens,)), table, neox) if width else None
    norms = None
    if offset is not None:
        norms = tuple(rowwise.Norm(bench.random(size, scale=0.5), 0.1, offset) for _ in "qk")

    q, k, v = (part.unflatten(1, (-1, size)).to(torch.float32, copy=True) for part in parts)
    if norms:
        q, k = _normed(q, norms[0]), _normed(k, norms[1])
    for own in (q, k) if turn else ():
        rotary.rotate_(own, *turn)
    expected = cache.to(torch.float32, copy=True)
    expected.flatten(1, 2)[:, slots[slots >= 0]] = torch.stack((k, v))[:, slots >= 0]
    arguments = bench.moved(*parts, cache, slots, turn, norms)
    bench.assert_close(qkv.prepare(*arguments), q.flatten(1))
    bench.assert_close(arguments[3], expected)


_ACTIVATIONS = st.sampled_from(["silu", "gelu", "gelu_tanh"])
_ROWS = {"rows": st.integers(1, 9), "width": st.integers(1, 300) | st.sampled_from([4096, 5376])}


@checks(offset=st.integers(0, 1), adds=_FLAG, **_ROWS)
def norm(bench, rows, width, offset, adds):
    x = bench.random(rows, width + 3, scale=300)[:, :width]  # its squares overflow in float16
    residual = bench.random(rows, width) if adds else None
    own = rowwise.Norm(bench.random(width, scale=0.5), 1e3, offset)
    total = x.float() + residual.float() if adds else x
    results = rowwise.rms_norm(*bench.moved(own, x, residual))
    for result, expected in zip(results, (_normed(total, own), total)):
        bench.assert_close(result, expected)


@checks(kind=_ACTIVATIONS, scale=st.sampled_from([2, 40]), **_ROWS)
def gate(bench, rows, width, kind, scale):
    x = bench.random(rows, 2 * width + 1, scale=scale)[:, 1:]
    first, second = x.float().chunk(2, 1)
    activated = functional.gelu(first, approximate="tanh" if "tanh" in kind else "none")
    expected = (functional.silu(first) if kind == "silu" else activated) * second
    bench.assert_close(rowwise.gate(*bench.moved(x), kind), expected)


_SIZES = st.sampled_from([64, 8, 50, 136])


@checks(
    {"tokens": 90, "experts": 3, "count": 2, "hidden": 136, "inner": 72, "clamps": False},
    tokens=st.integers(1, 40),
    experts=st.integers(1, 9),
    count=st.integers(1, 3),
    hidden=_SIZES,
    inner=_SIZES,
    clamps=_FLAG,
)
def experts(bench, tokens, experts, count, hidden, inner, clamps):
    x = bench.random(tokens, hidden)
    gate_up = bench.random(experts, 2 * inner, hidden, scale=hidden**-0.5)
    down = bench.random(experts, hidden, inner, scale=inner**-0.5)
    weights, chosen = moe.route(torch.randn(tokens, experts), min(count, experts), True)
    expected, clamped = moe.mix(x.float(), gate_up.float(), down.float(), weights, chosen), None
    if clamps:
        gate_up, down = gate_up.mT.contiguous().mT, down.mT.contiguous().mT
        biases = bench.random(experts, 2 * inner), bench.random(experts, hidden)
        clamped, own = grouped.Clamped(*biases, 1.702, 1.0), chosen.long()
        both = torch.einsum("th,tkih->tki", x.float(), gate_up[own].float()) + biases[0][own]
        first, up = both[..., ::2].clamp(max=1), both[..., 1::2].clamp(-1, 1)
        between = first * (1.702 * first).sigmoid() * (up + 1)
        results = torch.einsum("tki,tkhi->tkh", between, down[own].float()) + biases[1][own]
        expected = (results * weights[..., None]).sum(1)
    result = grouped.mix(*bench.moved(x, gate_up, down, weights, chosen, clamped))
    bench.assert_close(result, expected)


@checks(tokens=st.integers(1, 80), slots=st.integers(1, 4), inputs=_SIZES, outputs=_SIZES)
def adapters(bench, tokens, slots, inputs, outputs):
    x, weights = bench.random(tokens, inputs), bench.random(slots, outputs, inputs, scale=0.1)
    whole, chosen = bench.random(tokens, outputs + 5), torch.randint(-1, slots, (tokens,))
    expected = whole.to(torch.float32, copy=True)
    lora.add_products_(expected[:, 2:-3], x, weights, lora.group_rows(chosen), 0.5)
    whole, x, weights, chosen = bench.moved(whole, x, weights, chosen)
    grouped.add_products_(whole[:, 2:-3], x, weights, grouped.group_rows(chosen, slots), 0.5)
    bench.assert_close(whole, expected)


@checks(
    seed=st.integers(0, 10**6),
    tokens=st.sampled_from([0, 1, 5, 70]),
    inputs=st.sampled_from([7, 96, 200]),
    biased=_FLAG,
)
def quantised(bench, seed, tokens, inputs, biased):
    weight, exact = random_matrix(random.Random(seed), inputs, bench.device)
    x = bench.random(tokens, inputs, scale=1 / float(exact.norm(dim=1).max() + 1))
    bias = bench.random(len(exact)) if biased else None
    expected = x.double() @ exact.T + (bias if biased else 0)
    x, bias = bench.moved(x, bias)
    bench.assert_close(multiply(x, weight, bias), expected)
