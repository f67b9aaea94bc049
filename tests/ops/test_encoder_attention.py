import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.ops.encoder_attention import attend_within


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4), split=st.booleans())
def test_a_token_sees_its_own_run_and_no_other(lengths, split):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, sum(lengths), 3, 5)
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * 0.7
    if split:
        scores += torch.block_diag(*(torch.ones(n, n) for n in lengths)).log()
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)
    output = attend_within(query, key, value, 0.7, lengths if split else None)
    torch.testing.assert_close(output, expected)
