"""The native sampler against transformers' processors, and against torch's own random numbers."""

import math
from array import array

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from support.kernels import matrix, near, only_on_x86, running_on
from vllm_hijack.ops.cpu import library
from vllm_hijack.ops.cpu.sampling import Draw, follows_torch, pick, seeds

pytestmark = only_on_x86
SETTINGS = st.fixed_dictionaries(
    {"temperature": st.sampled_from([0.3, 1, 5])},
    optional={
        "top_k": st.sampled_from([1, 7, 100, 10**30]),
        "top_p": st.sampled_from([1e-6, 0.3, 0.9, 0.99]),
        "min_p": st.sampled_from([0.01, 0.5, 1]),
        "repetition_penalty": st.sampled_from([0.5, 1.3]),
        "frequency_penalty": st.sampled_from([-1, 0.4]),
        "presence_penalty": st.sampled_from([-0.5, 2]),
    },
)


@pytest.fixture(params=library.INSTRUCTION_SETS, autouse=True)
def isa(request):
    with running_on(request.param, 2):
        yield


def logprobs(logits, draw):
    row, seen = logits[draw.row][None].double(), torch.tensor([[*draw.prompt, *draw.output]]).long()
    row = transformers.RepetitionPenaltyLogitsProcessor(float(draw.repetition_penalty))(seen, row)
    counts = torch.bincount(torch.tensor(draw.output).long(), minlength=row.shape[1])
    row -= draw.frequency_penalty * counts + draw.presence_penalty * (counts > 0)
    row /= draw.temperature or 1
    if draw.top_k > 0:
        row = transformers.TopKLogitsWarper(draw.top_k)(None, row)
    row = transformers.TopPLogitsWarper(draw.top_p)(None, row)
    return transformers.MinPLogitsWarper(draw.min_p)(None, row)[0].log_softmax(0)


def case(draw, width, settings):
    torch.manual_seed(draw(st.integers(0, 99)))
    logits = matrix(draw, 2, width, dtype=torch.float32).mul_(3)
    logits[:, 1:][torch.rand(2, width - 1) < 0.2] = -torch.inf
    prompt, output = (array("q", torch.randint(width, [n]).tolist()) for n in (9, 30))
    return logits, Draw(1, prompt=prompt, output=output, **settings)


@given(st.data(), near(64, 1000), SETTINGS, st.sampled_from([0, 1 - 2**-53]) | st.floats(0, 1))
def test_the_token_its_rank_and_the_likeliest(data, width, settings, chance):
    logits, draw = case(data.draw, width, settings)
    exact, count = logprobs(logits, draw), min(width, 6)
    draws = [draw._replace(chance=chance, logprobs=count), draw._replace(temperature=0), Draw(0)]
    [(token, rank, value), *best], [greedy], [plain] = pick(logits, draws)
    assert (greedy[0], plain[0]) == (exact.argmax(), logits[0].argmax())
    assert (rank, value) == (
        1 + (exact > exact[token]).sum(),
        pytest.approx(float(exact[token]), abs=1e-4),
    )
    assert exact[:token].exp().sum() - 1e-4 <= chance <= exact[: token + 1].exp().sum() + 1e-4
    tokens, ranks, values = map(list, zip(*best))
    assert (ranks, len(set(tokens))) == (list(range(1, count + 1)), count)
    for wanted in (exact[tokens], exact.topk(count).values):
        assert values == pytest.approx(wanted.tolist(), abs=1e-4)


@given(st.data(), near(64, 1000), SETTINGS, st.integers(0, 2**64 - 1))
def test_a_seed_gives_the_token_that_torchs_noise_gives(data, width, settings, seed):
    assert follows_torch()
    logits, draw = case(data.draw, width, settings)
    ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
    race = logprobs(logits, draw).exp() / torch.empty(3, width).exponential_(generator=theirs)
    found = pick(logits, [draw._replace(seed=own) for own in seeds(ours, 3, width)])
    assert [entries[0][0] for entries in found] == race.argmax(1).tolist()
    assert ours.get_state().equal(theirs.get_state())


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_p": 0.8, "top_k": 20, "repetition_penalty": 1.5},
        {"min_p": 0.1, "presence_penalty": 1},
    ],
)
def test_draws_follow_the_distribution(settings, seeded):
    """Pearson's test, at about four standard deviations. It must also see a tenth more heat."""
    torch.manual_seed(0)
    logits, count = torch.randn(1, 200), 20_000
    draw = Draw(0, temperature=0.8, output=array("q", logits[0].topk(5).indices), **settings)
    generator, chances = torch.Generator().manual_seed(1), torch.rand(count).tolist()
    luck = [{"seed": seeds(generator, 1, 200)[0]} if seeded else {"chance": c} for c in chances]
    shares = logprobs(logits, draw).exp()
    kept, freedom = shares > 0, int((shares > 0).sum()) - 1

    def deviations(own):
        tokens = [
            entries[0][0] for entries in pick(logits, [own._replace(**each) for each in luck])
        ]
        found, expected = torch.bincount(torch.tensor(tokens), minlength=200), count * shares
        statistic = ((found - expected)[kept] ** 2 / expected[kept]).sum()
        return torch.inf if found[~kept].any() else (statistic - freedom) / (2 * freedom) ** 0.5

    assert deviations(draw) < 4 < deviations(draw._replace(temperature=0.92))


def test_tokens_that_tie_at_a_cut_are_all_kept():
    for limit in ({"top_k": 2}, {"top_p": 0.01}):
        [[(_, rank, value)]] = pick(
            torch.zeros(1, 100), [Draw(0, logprobs=0, temperature=1, **limit)]
        )
        assert (rank, value) == (1, pytest.approx(-math.log(100)))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_with_no_distribution_gives_no_token(value):
    logits = torch.zeros(2, 99)
    logits[1, 50] = value
    assert pick(logits, [Draw(0)])
    assert pick(logits, [Draw(0), Draw(1)]) is None
    assert pick(logits[:1] - torch.inf, [Draw(0)]) is None
