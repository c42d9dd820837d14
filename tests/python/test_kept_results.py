"""The values that the forward pass keeps for gradients. One that is misplaced only makes those a little less exact."""

import pytest
import torch

import reference
from checks import Expected, assert_identical
from spanattn import masks
from spanattn._runtime import passes
from spanattn._runtime.options import Options
from spanattn._runtime.placing import place_terms
from spanattn._runtime.results import Results
from spanattn.portable._residuals import residual_of

UNWRITTEN = 77
SCALE = 0.125
# Queries, keys, heads and head size. They end in either half of a warp's rows, and the first queries may see no key.
SHAPES = [(20, 20, 2, 64), (75, 60, 4, 64), (133, 300, 2, 96), (333, 333, 2, 128), (41, 200, 8, 128), (70, 70, 2, 256)]
FIELDS = Results._fields[1:6]

pytestmark = [pytest.mark.each_cpu_level, pytest.mark.parametrize("shape", SHAPES, ids=str)]


def inputs(target, shape, dtype):
    """Peaked scores, and values whose first column sums the weights."""
    queries, keys, heads, size = shape
    q, k, v = target.inputs(2, queries, keys, heads, 2, size, dtype=dtype)
    v[..., 0] = 1
    return 3 * q, k, v


def forward(target, q, k, v, fields, out_dtype=None):
    """Each result lies before a spare token and head, which must stay as they are."""
    batch, queries, heads, size = q.shape
    kinds = {"out": ((size,), out_dtype or q.dtype), "out_residual": ((size,), torch.int8)}
    kinds["lse_parts"] = ((2,), torch.float32)
    wholes = {}
    for name in ("out", *fields):
        tail, dtype = kinds.get(name, ((), torch.float32))
        wholes[name] = q.new_full((batch, queries + 1, heads + 1, *tail), UNWRITTEN, dtype=dtype)
    options = Options(scale=SCALE, backend=target.backend, out_dtype=out_dtype)
    call = place_terms(q, k, v, masks.causal()._terms, options)
    results = passes.forward(call, Results(**{name: whole[:, :-1, :-1] for name, whole in wholes.items()}))
    for whole in wholes.values():
        assert (whole[:, -1] == UNWRITTEN).all()
        assert (whole[:, :, -1] == UNWRITTEN).all()
    return results


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_is_what_rounding_took(in_library, shape, dtype):
    q, k, v = inputs(in_library, shape, dtype)
    kept, wide = forward(in_library, q, k, v, FIELDS), forward(in_library, q, k, v, ["lse"], torch.float32)
    assert_identical([kept.out, kept.lse], [wide.out.to(dtype), wide.lse])
    assert torch.equal(kept.out_residual, residual_of(wide.out, kept.out))
    sees = kept.lse > -torch.inf
    torch.testing.assert_close(kept.weight_excess, torch.where(sees, wide.out[..., 0] - 1, 0), rtol=0, atol=5e-6)
    exact = Expected(q, k, v, reference.causal(*shape[:2]), scale=SCALE).exact.lse
    torch.testing.assert_close(kept.lse.double() + kept.lse_residual, exact, rtol=0, atol=5e-5)
    assert (kept.lse_residual.abs() <= 2**-23 * kept.lse.abs().clamp(min=1)).all()


def test_beside_huge_scores_the_residual_counts_the_keys(in_library, shape):
    q, k, v = inputs(in_library, shape, torch.bfloat16)
    for tensor in (q, k):
        tensor.zero_()[..., 0] = 1024
    kept = forward(in_library, q, k, v, FIELDS)
    keys_seen = reference.causal(*shape[:2]).sum(-1, keepdim=True).to(q.device, torch.float64)
    exact = (1024**2 * SCALE + keys_seen.log()).expand(kept.lse.shape)
    torch.testing.assert_close(kept.lse.double() + kept.lse_residual, exact, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", FIELDS)
def test_none_depends_on_the_others(in_library, shape, name):
    q, k, v = inputs(in_library, shape, torch.bfloat16)
    alone = forward(in_library, q, k, v, {name} if name == "out_residual" else {"lse", name})
    together = forward(in_library, q, k, v, FIELDS)
    assert_identical([alone.out, getattr(alone, name)], [together.out, getattr(together, name)])
