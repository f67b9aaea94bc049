import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.ops import linear


@given(
    lead=st.lists(st.integers(0, 3), min_size=1, max_size=2),
    inputs=st.integers(1, 9),
    outputs=st.integers(1, 200),
    biased=st.booleans(),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_it_is_the_float32_product_rounded_once(monkeypatch, lead, inputs, outputs, biased, dtype):
    monkeypatch.setattr(linear, "_SLICE", 1)
    torch.manual_seed(0)
    x, weight = torch.randn(*lead, inputs).to(dtype), torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs).to(dtype) if biased else None
    expected = x.float() @ weight.float().T + (bias.float() if biased else 0)
    result = linear.widened_linear(x, weight, bias)
    torch.testing.assert_close(result, expected.to(dtype))
    assert result.is_contiguous()
