"""What the tests of the compatibility modules share. They choose a device and a dtype, and never a back end."""

import math
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

import reference
from checks import Expected, differentiate, dirty_allocator, with_nan


class Place(NamedTuple):
    device: str
    dtype: torch.dtype

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, dtype=torch.float32).to(self.dtype)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def inputs(self, batch, q_len, k_len, heads=4, key_heads=2, size=64, value_size=None):
        """Unit-normal q, k and v; with `batch=None` they have three axes."""
        lead = () if batch is None else (batch,)
        shapes = ((q_len, heads, size), (k_len, key_heads, size), (k_len, key_heads, value_size or size))
        return [self.randn(*lead, *shape) for shape in shapes]


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
on_each_device = pytest.mark.parametrize("device", DEVICES)
everywhere = pytest.mark.parametrize(
    "place",
    [
        pytest.param(Place("cpu", torch.float32), id="cpu-float32"),
        pytest.param(Place("cpu", torch.bfloat16), id="cpu-bfloat16"),
        pytest.param(Place("cuda", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu),
    ],
)
CPU = Place("cpu", torch.float32)

# The second sequence is empty, and the last has more queries than keys.
CU_Q, CU_K = [0, 70, 70, 200, 290], [0, 150, 150, 280, 330]


def packed_cells(rule=reference.everything):
    return reference.packed(CU_Q, CU_K, CU_Q[-1], CU_K[-1], rule)


def check(function, q, k, v, visible=None, *, inside=None, **options):
    """Holds a function from q, k and v to `out` or `(out, lse)`, all in the native layout, to float64 attention.

    `inside` is the plain mask of the sequences alone; tokens that take no part in it are filled with NaN.
    """
    dout = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    expected = Expected(q, k, v, visible, dout, **options)
    if inside is not None:
        q, k, v = with_nan(q, ~inside.any(3)), with_nan(k, ~inside.any(2)), with_nan(v, ~inside.any(2))

    def with_lse(*qkv):
        results = function(*qkv)
        return results if isinstance(results, tuple) else (results, expected.exact.lse)

    dirty_allocator(q, k, v)
    results = differentiate(with_lse, q, k, v, dout)
    assert results.out.dtype == q.dtype
    expected.assert_matches(results)


def heads_first(function):
    """A function of `[B, H, S, D]` tensors as one of the native layout."""
    return lambda *qkv: function(*(tensor.transpose(1, 2) for tensor in qkv)).transpose(1, 2)


def from_flash_lse(lse):
    assert lse.is_contiguous()
    assert not (lse == -math.inf).any()
    return lse.masked_fill(lse == math.inf, -math.inf).mT


def used_cells(q_ranges, k_ranges, q_len, k_len, rule=reference.everything):
    """The rule inside each pair of token ranges."""
    parts = [reference.packed(q, k, q_len, k_len, rule) for q, k in zip(q_ranges, k_ranges, strict=True)]
    return torch.stack(parts).sum(0).to(parts[0].dtype)


@contextmanager
def defaults(dtype, device):
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
