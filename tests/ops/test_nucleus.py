import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vllm_hijack.ops.nucleus import lowest_kept


@given(
    st.integers(0, 99),
    st.integers(1, 2000),
    st.sampled_from([0.1, 1, 5]),
    st.sampled_from([-1, 1, 7, 600, 5000]),
    st.sampled_from([1e-6, 0.3, 0.9, 0.999, 1.0]),
)
def test_it_keeps_what_transformers_keeps(seed, width, spread, top_k, top_p):
    torch.manual_seed(seed)
    logits = torch.randn(1, width, dtype=torch.float64) * spread
    kept = TopKLogitsWarper(top_k)(None, logits) if top_k > 0 else logits
    kept = TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept
    assert torch.equal(logits >= lowest_kept(logits[0], top_k, top_p), kept.isfinite())
