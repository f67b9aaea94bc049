import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_hijack.ops.rotary import rotate_


@given(
    tokens=st.integers(0, 5),
    heads=st.integers(1, 4),
    pairs=st.integers(1, 5),
    rest=st.integers(0, 3),
    neox=st.booleans(),
)
def test_rotation_is_a_complex_product_and_touches_nothing_else(tokens, heads, pairs, rest, neox):
    torch.manual_seed(0)
    angles, positions = torch.rand(50, pairs) * 6, torch.randint(50, (tokens,))
    buffer = torch.randn(tokens, heads + 1, 2 * pairs + rest)
    expected = buffer.clone()
    real = torch.arange(pairs) * (1 if neox else 2)
    imaginary = real + (pairs if neox else 1)
    turned = torch.complex(buffer[:, :heads, real], buffer[:, :heads, imaginary])
    turned *= torch.exp(1j * angles[positions, None])
    expected[:, :heads, real], expected[:, :heads, imaginary] = turned.real, turned.imag

    rotate_(buffer[:, :heads], positions, torch.cat([angles.cos(), angles.sin()], -1), neox)
    torch.testing.assert_close(buffer, expected)
