import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.ops.lora import add_products_, group_rows


@given(st.lists(st.integers(-1, 2), max_size=9), st.integers(1, 5), st.integers(1, 5))
def test_each_row_gets_its_own_adapters_product(adapters, inputs, outputs):
    torch.manual_seed(0)
    x, weights = torch.randn(len(adapters), inputs), torch.randn(3, outputs, inputs)
    buffer = torch.randn(len(adapters), outputs + 2)
    expected = buffer.clone()
    for row, adapter in enumerate(adapters):
        if adapter >= 0:
            expected[row, 1:-1] += 0.5 * weights[adapter] @ x[row]
    groups = group_rows(torch.tensor(adapters, dtype=torch.long))
    add_products_(buffer[:, 1:-1], x, weights, groups, 0.5)
    torch.testing.assert_close(buffer, expected)
