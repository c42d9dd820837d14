"""The backward pass as a ring calls it: on one chunk of keys, with the `out` and `lse` of all."""

import pytest
import torch

import reference
from checks import Expected, Results
from spanattn import masks
from spanattn._api.attention import attention_gradients
from spanattn._runtime.options import Options


@pytest.mark.parametrize(("size", "value_size"), [(20, 6), (128, 128), (192, 128), (256, 256)])
def test_chunks_of_keys_accumulate_to_the_whole_gradient(target, size, value_size):
    q, k, v = target.inputs(2, 150, 333, 4, 2, size, value_size)
    dout, dlse = target.randn(2, 150, 4, value_size), target.randn(2, 150, 4, dtype=torch.float32)
    whole = target.run(q, k, v, masks.causal())
    dq, dk, dv = (torch.ones_like(tensor, dtype=torch.float32) for tensor in (q, k, v))
    # The first 83 queries see nothing of the last chunk.
    for chunk, mask in (
        (slice(0, 130), None),
        (slice(130, 266), masks.window(None, 67)),
        (slice(266, 333), masks.causal()),
    ):
        arguments = (dout, q, k[:, chunk], v[:, chunk], whole.out, whole.lse, mask, Options(backend=target.backend))
        attention_gradients(*arguments, dlse=dlse, into=(dq, dk[:, chunk], dv[:, chunk]), accumulate=True)
    results = Results(whole.out, whole.lse, dq - 1, dk - 1, dv - 1)
    Expected(q, k, v, reference.causal(150, 333), dout, dlse).assert_matches(results)


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_callers_tensors_are_overwritten(target, is_wide):
    q, k, v = target.inputs(None, 70, 90, size=64)
    dout, whole = torch.randn_like(q), target.run(q, k, v)
    into = [torch.full_like(x, torch.nan, dtype=torch.float32 if is_wide else x.dtype) for x in (q, k, v)]
    attention_gradients(dout, q, k, v, whole.out, whole.lse, None, Options(backend=target.backend), into=into)
    Expected(q, k, v, None, dout).assert_matches(Results(whole.out, whole.lse, *into))


pytestmark = pytest.mark.each_cpu_level


def test_accumulating_needs_float32(target):
    q, k, v = target.inputs(None, 7, 9, dtype=torch.float16)
    whole, into = target.run(q, k, v), [torch.zeros_like(x) for x in (q, k, v)]
    with pytest.raises(TypeError, match="dq is float16; it must be float32"):
        attention_gradients(q, q, k, v, whole.out, whole.lse, None, Options(), into=into, accumulate=True)
