"""The gated delta rule, against its definition."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_hijack.ops import delta_rule


def by_definition(query, key, value, decay, rate, state):
    outputs = []
    for q, k, v, g, b in zip(*(own.double() for own in (query, key, value, decay, rate))):
        state = state.double() * g.exp()[:, None, None]
        update = b[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
        state = state + torch.einsum("hk,hv->hkv", k, update)
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    return torch.stack(outputs).float(), state.float()


@settings(max_examples=25)
@given(st.integers(1, 3 * delta_rule.CHUNK), st.sampled_from([1e-3, 1, 100]), st.integers(0, 99))
def test_a_scan_and_then_steps_follow_the_definition(tokens, strength, seed):
    torch.manual_seed(seed)
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens + 1, 3, 8), dim=-1)
    decay, rate = -strength * torch.rand(tokens + 1, 3), torch.rand(tokens + 1, 3)
    given, pool = (query, key, torch.randn(tokens + 1, 3, 5), decay, rate), torch.randn(3, 3, 8, 5)
    others, (expected, state) = pool[[0, 2]], by_definition(*given, pool[1])
    first = delta_rule.scan_(*(own[:-1] for own in given), pool[1])
    last = delta_rule.step_(*(own[-1:] for own in given), pool, torch.tensor([1]))
    torch.testing.assert_close(torch.cat([first, last]), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(pool[1], state, atol=1e-3, rtol=1e-3)
    assert torch.equal(pool[[0, 2]], others)
