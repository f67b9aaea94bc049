import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.ops.moe import mix, route


@given(
    tokens=st.integers(0, 9),
    experts=st.integers(1, 6),
    count=st.integers(1, 6),
    renormalize=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    seed=st.integers(0, 2**16),
)
def test_each_token_gets_the_weighted_sum_of_its_likeliest_experts(
    tokens, experts, count, renormalize, dtype, seed
):
    torch.manual_seed(seed)
    count = min(count, experts)
    x, logits = torch.randn(tokens, 8).to(dtype), torch.randn(tokens, experts)
    gate, up, down = (
        (torch.randn(experts, *shape) / 4).to(dtype) for shape in ((5, 8), (5, 8), (8, 5))
    )

    output = mix(x, torch.cat((gate, up), 1), down, *route(logits, count, renormalize))

    expected = torch.zeros(tokens, 8, dtype=torch.float64)
    for into, own, odds in zip(expected, x.double(), logits.double().exp()):
        best = sorted(range(experts), key=odds.tolist().__getitem__)[-count:]
        for expert in best:
            inner = gate[expert].double() @ own
            inner = inner * inner.sigmoid() * (up[expert].double() @ own)
            share = odds[expert] / (odds[best] if renormalize else odds).sum()
            into += share * (down[expert].double() @ inner)
    assert output.dtype == dtype
    tolerance = 1e-5 if dtype is torch.float32 else 5e-2
    torch.testing.assert_close(output.double(), expected, atol=tolerance, rtol=tolerance)
