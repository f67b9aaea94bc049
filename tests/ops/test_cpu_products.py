"""Products with quantised weights and in bfloat16 pairs, on every instruction set and extension."""

import math
import random
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.kernels import VARIANTS, assert_rounded, matrix, near, only_on_x86, running_on
from support.levels import packed, random_matrix, random_part
from vllm_hijack.ops import quantised
from vllm_hijack.ops.cpu import kernels, library, tuning
from vllm_hijack.ops.cpu.records import Linear, call, numbers, rows

pytestmark = only_on_x86
SEEDS, TOKENS = st.integers(0, 10**6), st.integers(0, 6) | st.sampled_from([11, 12, 17, 26, 130])
INPUTS = near(32, 256, 544)


def start(seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1 + seed % 3)
    return random.Random(seed)


def product(x, linear):
    """In float32, so that no rounding of the result hides an error."""
    outputs, y = linear.weight.shape[0], torch.empty(len(x), linear.weight.shape[0])
    call(
        "linear",
        linear.record(outputs, x.shape[1]),
        rows(x, *x.shape),
        rows(y, *y.shape),
        numbers(len(x)),
    )
    return y


def in_bytes(x, part):
    """The inputs as the kernel rounds them: by the largest of each 16 or 32 that are stored."""
    order = torch.arange(part.depth) if part.order is None else part.order.long()
    real = (order >= 0) & (order < x.shape[1])
    units = (x.float()[:, order * real] * real).unflatten(1, (-1, 16 if part.group % 32 else 32))
    tops = units.abs().amax(2, True)
    rounded = ((units * (torch.tensor(127.0) / tops)).round() * (tops / 127)).nan_to_num()
    return rounded.flatten(1)[:, real][:, order[real].argsort()].double()


@given(SEEDS, INPUTS, st.sampled_from([quantised.BAND, 1]))
def test_the_reference_follows_the_formula(seed, inputs, band):
    with mock.patch.object(quantised, "BAND", band):
        weight, exact = random_matrix(start(seed), inputs)
        x, bias = torch.randn(2, 3, inputs), torch.randn(len(exact))
        assert_rounded(quantised.multiply(x, weight, bias), x.double() @ exact.T + bias)


@given(SEEDS, INPUTS, st.floats(0, 1), st.floats(0, 1))
def test_some_columns_keep_their_weights(seed, inputs, one, other):
    levels, exact = random_part(start(seed), 5, inputs)
    first, last = sorted(int(own * (inputs - 1)) for own in (one, other))
    part = packed(levels.columns(torch.arange(first, last + 1)))
    assert_rounded(part.floats(torch.arange(5)), exact[:, first : last + 1], 1e-6)


@pytest.mark.parametrize("isa", library.INSTRUCTION_SETS)
@given(st.data(), SEEDS, TOKENS, INPUTS)
def test_in_floats(isa, data, seed, tokens, inputs):
    with running_on(isa, 1):
        weight, exact = random_matrix(start(seed), inputs)
        x, bias = matrix(data.draw, tokens, inputs), matrix(data.draw, len(exact))
        assert_rounded(product(x, Linear(weight, bias)), x.double() @ exact.T + bias)
        table, ids = weight.parts[0], torch.randint(weight.parts[0].rows, (2, tokens))
        if table.order is None:
            assert_rounded(kernels.embed(ids, table, x.dtype), exact[ids], 1e-6)


@pytest.mark.parametrize("variant", [own for own in VARIANTS if "bf16" not in own])
@settings(max_examples=60)
@given(st.data(), SEEDS, TOKENS, INPUTS, st.booleans())
def test_in_bytes(variant, data, seed, tokens, inputs, extreme):
    with running_on(variant, 1):
        weight, exact = random_matrix(start(seed), inputs)
        assume(not any(part.form.fp8 for part in weight.parts))
        x = matrix(data.draw, tokens, inputs)
        x = x.fill_(-1) if extreme else x
        pairs = zip(weight.parts, exact.split([part.rows for part in weight.parts]))
        wanted = torch.cat([in_bytes(x, part) @ own.T for part, own in pairs], 1)
        result = product(x, Linear(weight, rounds=True))
        assert_rounded(result, wanted, 1e-4)
        if tokens > 1:
            x[0, seed % inputs] = torch.nan
            beside_a_nan = product(x, Linear(weight, rounds=True))
            assert beside_a_nan[0].isnan().all()
            assert beside_a_nan[1:].equal(result[1:])


@settings(max_examples=50)
@given(st.data(), SEEDS, TOKENS, near(48, 100), near(64, 640, 1282))
def test_in_pairs(data, seed, tokens, outputs, inputs):
    with running_on("avx512_bf16", 1):
        start(seed)
        x, weight = (
            matrix(data.draw, tokens, inputs),
            matrix(data.draw, outputs, inputs, dtype=torch.bfloat16),
        )
        rounded = x if inputs % 2 else x.bfloat16()
        assert_rounded(
            product(x, Linear(weight, rounds=True)), rounded.double() @ weight.double().T
        )
        x[:1, seed % inputs] = torch.nan
        assert product(x, Linear(weight, rounds=True)).isnan().all(1).equal(x.isnan().any(1))


def test_a_bad_call_with_quantised_weights_is_refused():
    weight, _ = random_matrix(start(0), 32)
    table = packed(random_part(start(1), 4, 32)[0]._replace(group=32))
    with pytest.raises(ValueError, match="weights of shape"):
        kernels.linear(torch.ones(1, 33), weight)
    for token in (-1, 4):
        with pytest.raises(IndexError, match="outside a table of 4"):
            kernels.embed(torch.tensor([token]), table, torch.float32)


@pytest.mark.parametrize(
    ("each", "setup", "chosen"),
    [
        ({"floats": 2, "pairs": 1, "torch": 0.9}, 0, (True, math.inf)),
        ({"floats": 2, "pairs": 3, "torch": 0.2}, 30, (False, 32)),
        ({"floats": 2, "pairs": 1, "torch": 0.5}, 30, (True, 128)),
    ],
)
def test_the_hand_over_follows_the_times(each, setup, chosen):
    def seconds(way, tokens):
        return each[way] * tokens + setup * (way == "torch")

    assert tuning.decide(seconds, has_pairs=True, has_torch=True) == chosen
    assert tuning.decide(seconds, has_pairs=False, has_torch=False) == (False, math.inf)


def test_the_measurement_runs_each_product():
    measure = tuning.tuned.__wrapped__
    with running_on("avx512_bf16", 1), mock.patch.object(tuning, "_SHAPE", (16, 32)):
        with mock.patch.object(tuning, "decide", return_value=tuning.Tuning()) as decide:
            measure()
        seconds, has_pairs, _ = decide.call_args.args
        assert has_pairs
        assert all(seconds(way, 8) > 0 for way in ("floats", "pairs", "torch"))
