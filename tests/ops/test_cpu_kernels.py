"""The native kernels against their PyTorch references, on every instruction set."""

from array import array

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from support.kernels import DTYPES, assert_rounded, matrix, near, only_on_x86, running_on
from vllm_hijack.ops import attention, rotary
from vllm_hijack.ops.cpu import decoder, kernels, library
from vllm_hijack.ops.cpu.records import Attention, Linear, Mlp, Norm, Positions, Rotary, Step
from vllm_hijack.ops.cpu.sampling import Draw, pick

pytestmark = only_on_x86
TOKENS = st.integers(0, 8) | near(16, 32, 128, 133)
GATES = {"silu": functional.silu, "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh")}


@pytest.fixture(params=library.INSTRUCTION_SETS, autouse=True)
def isa(request):
    with running_on(request.param, 1):
        yield request.param


def start(data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    return data.draw


def maybe(draw, value):
    return value if draw(st.booleans()) else None


def product(x, linear):
    bias = None if linear.bias is None else linear.bias.double()
    return functional.linear(x.double(), linear.weight.double(), bias)


def normed(x, norm):
    if norm.weight is None:
        return x
    scale = (x.square().mean(-1, True) + norm.epsilon).rsqrt()
    return x * scale * (norm.offset + norm.weight.double())


def gated(x, activation):
    gate, value = x.double().chunk(2, -1)
    return GATES[activation](gate) * value


def draw_linear(draw, outputs, inputs):
    weight = matrix(draw, outputs, inputs).mul_(inputs**-0.5)
    return Linear(weight, maybe(draw, matrix(draw, outputs)))


def draw_norm(draw, width):
    return Norm(matrix(draw, width), 1e-5, draw(st.integers(0, 1)))


def draw_mlp(draw, hidden):
    inner, activation = draw(near(256)), draw(st.sampled_from(sorted(GATES)))
    return Mlp(draw_linear(draw, 2 * inner, hidden), draw_linear(draw, hidden, inner), activation)


@given(st.data(), TOKENS, near(1, 48, 200, 400), near(320, 640), st.booleans())
def test_linear(data, tokens, outputs, inputs, transposed):
    draw = start(data)
    x = matrix(draw, inputs, tokens).T if transposed else matrix(draw, tokens, inputs)
    linear, dtype = draw_linear(draw, outputs, inputs), maybe(draw, draw(DTYPES))
    result = kernels.linear(x[None], *linear[:2], dtype)
    assert result.dtype == (dtype or x.dtype)
    assert_rounded(result, product(x[None], linear))


@given(st.data(), TOKENS, near(256, 512))
def test_norm(data, tokens, width):
    draw = start(data)
    x, norm = matrix(draw, tokens, width), draw_norm(draw, width)
    residual = maybe(draw, matrix(draw, tokens, width))
    total = x.double() + (0 if residual is None else residual)
    for result, exact in zip(kernels.rms_norm(norm, x, residual), (normed(total, norm), total)):
        assert_rounded(result, exact, 1e-6)


@given(st.data(), TOKENS, near(256), st.sampled_from(sorted(GATES)), st.sampled_from([1, 40]))
def test_gate(data, tokens, width, activation, scale):
    x = matrix(start(data), tokens, 2 * width).mul_(scale)
    assert_rounded(kernels.gate(x, activation), gated(x, activation), 1e-6)


@given(st.data(), TOKENS, st.integers(1, 5), st.integers(2, 256), st.booleans())
def test_rotary(data, tokens, heads, size, neox):
    draw = start(data)
    x, table = (
        matrix(draw, tokens, heads * size),
        matrix(draw, 9, 2 * draw(st.integers(1, size // 2))),
    )
    positions, exact = torch.randint(9, (tokens,)), x.double()
    if tokens:
        rotary.rotate_(exact.view(tokens, heads, size), positions, table, neox)
    kernels.rotate_(x, Positions(positions), Rotary(table, neox), size)
    assert_rounded(x, exact, 1e-6)


@given(st.data(), TOKENS, near(64))
def test_mlp(data, tokens, hidden):
    draw = start(data)
    x, mlp = matrix(draw, tokens, hidden), draw_mlp(draw, hidden)
    exact = product(gated(product(x, mlp.gate_up), mlp.activation), mlp.down)
    assert_rounded(decoder.FeedForward(mlp).run(x), exact)


class Batch:
    """Sequences scattered over a cache in which every slot of no sequence holds a NaN."""

    def __init__(self, draw, size, dtype=None):
        kv_heads, block = draw(st.integers(1, 3)), draw(st.sampled_from([1, 5, 16]))
        heads = kv_heads * draw(st.sampled_from([1, 2, 3, 4, 7]))
        lengths = draw(st.lists(near(48, 64, 150), max_size=4))
        queries = [draw(st.sampled_from([1, n]) | st.integers(0, n)) for n in lengths]
        counts = [-(-n // block) for n in lengths]
        tables = [t.tolist() for t in torch.randperm(sum(counts) + 1).split([*counts, 1])[:-1]]
        slots = [attention.slots_of(table, n, block) for table, n in zip(tables, lengths)]
        shape = (2, sum(counts) + 1, block, kv_heads, size)
        self.cache = torch.full(shape, torch.nan, dtype=dtype or draw(DTYPES))
        self.new, self.positions = [], []
        for own, count in zip(slots, queries):
            past = len(own) - count
            self.cache.flatten(1, 2)[:, own[:past]] = torch.randn(2, past, kv_heads, size).to(
                self.cache
            )
            self.new += own[past:].tolist()
            self.positions += range(past, len(own))
        self.spans = list(map(attention.Span, queries, slots))
        self.step, self.widths = (
            Step(queries, lengths, tables, block),
            [heads * size, *[kv_heads * size] * 2],
        )
        self.settings = Attention(
            heads,
            size**-0.5,
            window=maybe(draw, draw(near(64))),
            alibi_slopes=maybe(draw, torch.rand(heads)),
            soft_cap=maybe(draw, draw(st.sampled_from([1.0, 50.0]))),
            sinks=maybe(draw, matrix(draw, heads)),
        )

    def reference(self, query, key, value):
        """The result, and the cache afterwards."""
        cache, own, size = self.cache.clone(), self.settings, self.cache.shape[-1]
        keys, values = cache.flatten(1, 2)
        keys[self.new], values[self.new] = (
            x.unflatten(1, (-1, size)).to(cache) for x in (key, value)
        )
        tiles = attention.make_tiles(self.spans, cache.device, own.window)
        heads = query.float().unflatten(1, (-1, size))
        return attention.attend(heads, keys, values, tiles, *own[1:]).flatten(1), cache


@given(st.data(), near(64, 80, 255))
def test_attention(data, size):
    draw = start(data)
    batch = Batch(draw, size)
    qkv = matrix(draw, batch.step.tokens, sum(batch.widths)).split(batch.widths, 1)
    exact, cache = batch.reference(*qkv)
    assert_rounded(kernels.attend(batch.settings, batch.step, batch.cache, *qkv), exact)
    torch.testing.assert_close(batch.cache, cache, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=60)
@given(st.data(), near(64), st.integers(2, 40))
def test_a_whole_layer(data, hidden, size):
    draw = start(data)
    batch = Batch(draw, size, torch.float32)
    tokens, table = batch.step.tokens, matrix(draw, 160, size // 2 * 2).tanh_()
    optional = {
        "query_norm": size,
        "key_norm": size,
        "after_attention": hidden,
        "after_mlp": hidden,
    }
    parts = decoder.Parts(
        draw_norm(draw, hidden),
        draw_linear(draw, sum(batch.widths), hidden),
        Rotary(table, draw(st.booleans())),
        batch.settings,
        draw_linear(draw, hidden, batch.widths[0]),
        draw_norm(draw, hidden),
        draw_mlp(draw, hidden),
        **{name: draw_norm(draw, n) for name, n in optional.items() if draw(st.booleans())},
    )
    x, residual = matrix(draw, tokens, hidden), maybe(draw, matrix(draw, tokens, hidden))
    positions = torch.tensor(batch.positions, dtype=torch.long)

    stream = x.double() + (0 if residual is None else residual)
    q, k, v = product(normed(stream, parts.before_attention), parts.qkv).split(batch.widths, 1)
    q, k = (normed(h.unflatten(1, (-1, size)), n) for h, n in zip((q, k), parts[7:9]))
    for heads in (q, k) if tokens else ():
        rotary.rotate_(heads, positions, *parts.rotary)
    attended, _ = batch.reference(q.flatten(1), k.flatten(1), v)
    stream = stream + normed(product(attended, parts.out), parts.after_attention)
    inner = gated(
        product(normed(stream, parts.before_mlp), parts.mlp.gate_up), parts.mlp.activation
    )
    exact = normed(product(inner, parts.mlp.down), parts.after_mlp), stream

    stack = decoder.Stack(batch.step, Positions(positions), x, residual)
    stack.add(decoder.Layer(parts, batch.cache))
    stack.run()
    for result, wanted in zip((stack.x, stack.residual), exact):
        assert_rounded(result, wanted, 5e-4)  # a norm of a few numbers magnifies their error


def _same_nans(result, exact):
    assert exact.isnan().any()
    assert torch.equal(result.isnan(), exact.isnan())


@settings(max_examples=40)
@given(st.data(), st.integers(1, 8) | near(32), near(64))
def test_a_nan_reaches_what_it_reaches_in_pytorch(data, tokens, width):
    draw = start(data)
    x, norm, mlp = (
        matrix(draw, tokens, 2 * width),
        draw_norm(draw, 2 * width),
        draw_mlp(draw, 2 * width),
    )
    # With every bit set, rounding to bfloat16 would carry it over into a zero.
    bits = {4: torch.int32, 2: torch.int16}[x.element_size()]
    x.view(bits)[draw(st.integers(0, tokens - 1)), draw(st.integers(0, 2 * width - 1))] = -1
    _same_nans(kernels.linear(x, *mlp.gate_up[:2]), product(x, mlp.gate_up))
    _same_nans(kernels.rms_norm(norm, x)[0], normed(x.double(), norm))
    _same_nans(kernels.gate(x, mlp.activation), gated(x, mlp.activation))
    _same_nans(decoder.FeedForward(mlp).run(x), normed(x.double(), norm))


@settings(max_examples=60)
@given(st.data(), st.integers(2, 40), st.integers(0, 2))
def test_attention_loses_no_nan(data, size, which):
    draw = start(data)
    batch = Batch(draw, size)
    assume(batch.step.tokens)
    qkv = matrix(draw, batch.step.tokens, sum(batch.widths)).split(batch.widths, 1)
    token = draw(st.integers(0, batch.step.tokens - 1))
    qkv[which][token, 0] = torch.nan
    result = kernels.attend(batch.settings, batch.step, batch.cache, *qkv)
    assert result[token, 0].isnan()
    others = torch.cat([torch.full([span.queries], n) for n, span in enumerate(batch.spans)])
    assert not result[others != others[token]].isnan().any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_is_not_finite_stays_so(dtype):
    x = torch.tensor([[torch.nan], [torch.inf], [-torch.inf], [3.4e38], [1e-40]]).repeat(4, 1)
    result = kernels.linear(x, torch.ones(9, 1), dtype=dtype)
    torch.testing.assert_close(result, x.to(dtype).expand(-1, 9), equal_nan=True)


def attend(tables=([0],), lengths=(2,), heads=2, cache=(2, 3, 4, 1, 8), tokens=2, block=4):
    step, query = Step([2], lengths, tables, block), torch.ones(tokens, 16)
    kernels.attend(Attention(heads, 1), step, torch.ones(cache), query, query[:, :8], query[:, :8])


def rotate(positions=(0, 1), width=4, size=4):
    checked = Positions(torch.tensor(positions))
    kernels.rotate_(torch.ones(2, 8), checked, Rotary(torch.ones(3, width), True), size)


ONES = torch.ones(4, 4)
BAD_CALLS = {
    "inputs": lambda: kernels.linear(ONES, torch.ones(4, 5)),
    "bias": lambda: kernels.linear(ONES, ONES, torch.ones(3)),
    "strided weights": lambda: kernels.linear(ONES, torch.ones(4, 8)[:, ::2]),
    "integers": lambda: kernels.linear(ONES, ONES.char()),
    "doubles": lambda: kernels.linear(ONES, ONES, dtype=torch.float64),
    "another device": lambda: kernels.linear(ONES, ONES.to("meta")),
    "no inputs": lambda: kernels.linear(ONES[:, :0], ONES[:, :0]),
    "norm's width": lambda: kernels.rms_norm(Norm(torch.ones(3)), ONES),
    "no weight": lambda: kernels.rms_norm(Norm(), ONES),
    "residual": lambda: kernels.rms_norm(Norm(ONES[0]), ONES, ONES[:2]),
    "odd gate": lambda: kernels.gate(torch.ones(2, 5), "silu"),
    "mlp": lambda: decoder.FeedForward(Mlp(Linear(ONES), Linear(ONES), "silu")),
    "position past the table": lambda: rotate((0, 3)),
    "negative position": lambda: rotate((0, -1)),
    "few positions": lambda: rotate((0,)),
    "wide table": lambda: rotate(width=6),
    "part of a head": lambda: rotate(size=5),
    "block past the cache": lambda: attend([[3]]),
    "negative block": lambda: attend([[-1]]),
    "short table": lambda: attend(lengths=[5]),
    "queries past the sequence": lambda: attend(lengths=[1]),
    "block size": lambda: attend(block=8),
    "tokens": lambda: attend(tokens=1),
    "groups": lambda: attend(cache=(2, 3, 4, 3, 8)),
    "head size": lambda: attend(cache=(2, 3, 4, 1, 257)),
    "no values": lambda: attend(cache=(1, 3, 4, 1, 8)),
    "no logits": lambda: pick(ONES[:, :0], [Draw(0)]),
    "row past the logits": lambda: pick(ONES, [Draw(4)]),
    "many log-probabilities": lambda: pick(ONES, [Draw(0, logprobs=5)]),
    "nothing kept": lambda: pick(ONES, [Draw(0, top_p=0)]),
    "narrow tokens": lambda: pick(ONES, [Draw(0, prompt=array("i", [1]))]),
}


def test_a_bad_call_never_reaches_native_code(monkeypatch):
    attend()
    rotate()
    monkeypatch.setattr(library, "entry_points", lambda: pytest.fail("it reached native code"))
    for call in BAD_CALLS.values():
        with pytest.raises((ValueError, IndexError), match=r"A kernel needs|are outside"):
            call()
