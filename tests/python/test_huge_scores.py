"""Both passes must round a huge score alike, or the backward pass gives its key another weight.

Such scores are too inexact in float32 to compare with float64. But `out` is linear in `v`, so whatever the weights are,
`dv . v` equals `dout . out` if the passes agree on them.
"""

from functools import partial

import pytest
import torch

import spanattn
from checks import RELATIVE_L2, differentiate
from spanattn import masks

EACH_SCALE = pytest.mark.parametrize("scale", [1.1e4, -1.3e7])


def assert_passes_agree(attention, q, k, v):
    dout = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    results = differentiate(attention, q, k, v, dout)
    terms = dout.double() * results.out
    forward, backward = terms.sum(1).unflatten(1, (k.shape[2], -1)).sum(2), (results.dv.double() * v).sum(1)
    assert (backward - forward).norm() <= 2 * RELATIVE_L2[q.dtype] * terms.norm()


@pytest.mark.each_cpu_level
@EACH_SCALE
@pytest.mark.parametrize(("queries", "keys", "size"), [(150, 300, 128), (3, 300, 64), (20, 20, 64), (70, 90, 256)])
def test_a_plain_call(target, scale, queries, keys, size):
    q, k, v = target.inputs(2, queries, keys, 4, 2, size)
    assert_passes_agree(lambda *qkv: target.attention(*qkv, masks.causal(), scale=scale, return_lse=True), q, k, v)


@pytest.mark.gpu
@EACH_SCALE
@pytest.mark.parametrize("chunks", [0, 2])
@pytest.mark.parametrize("size", [20, 64, 96, 128, 192, 256])
@pytest.mark.parametrize(
    "shape",
    [(40, 16, 32, 16, 8), (1, 2, 5000, 8, 2), (1, 130, 4200, 2, 1), (1, 2100, 2100, 10, 5), (6, 50, 400, 16, 2)],
    ids=["short", "decoded", "cut", "paired", "packed-heads"],
)
def test_each_way_to_share_the_work(gpu, scale, chunks, size, shape):
    q, k, v = gpu.inputs(*shape, size, 128 if size == 192 else size)
    whole = partial(gpu.attention, scale=scale, return_lse=True)
    assert_passes_agree(gpu.in_chunks(k.shape[1] // chunks, scale=scale) if chunks else whole, q, k, v)


@pytest.mark.each_cpu_level
@EACH_SCALE
@pytest.mark.parametrize("name", ["bias", "alibi_slopes", "sinks", "softcap", "dropout_p"])
def test_an_option(target, scale, name):
    q, k, v = target.inputs(1, 150, 200, size=64)
    value = {
        "bias": 8 * scale * target.randn(150, 200, dtype=torch.float32),
        "alibi_slopes": [scale / 7, scale / 30],
        "sinks": [20 * abs(scale), scale],
        "softcap": 30 * abs(scale),
        "dropout_p": 0.3,
    }[name]
    assert_passes_agree(lambda *qkv: target.attention(*qkv, scale=scale, return_lse=True, **{name: value}), q, k, v)


@pytest.mark.each_cpu_level
@EACH_SCALE
def test_chunks(target, scale):
    assert_passes_agree(target.in_chunks([100, 3, 197], scale=scale), *target.inputs(1, 150, 300, size=128))


@pytest.mark.filterwarnings("ignore:spanattn falls back")
@EACH_SCALE
@pytest.mark.parametrize("lengths", [[300], [1, 102, 197]], ids=str)
def test_chunks_whose_backward_pass_falls_back(target, scale, lengths):
    bias = target.randn(150, 1, dtype=torch.float32).requires_grad_()
    attention = target.in_chunks(lengths, scale=scale, bias=bias, deterministic=True)
    assert_passes_agree(attention, *target.inputs(1, 150, 300, size=128))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:spanattn falls back")
@EACH_SCALE
@pytest.mark.parametrize("size", [320, 576])
@pytest.mark.parametrize("chunks", [0, 1, 2])
def test_heads_too_wide_for_the_native_backward_pass(scale, size, chunks):
    def attention(q, k, v):
        if not chunks:
            return spanattn.attention(q, k, v, scale=scale, return_lse=True)
        return spanattn.chunked_attention(q, k.chunk(chunks, 1), v.chunk(chunks, 1), scale=scale, return_lse=True)

    q, k, v = (torch.randn(1, 150, 2, width, device="cuda").half() for width in (size, size, min(size, 512)))
    assert_passes_agree(attention, q, k, v)


@EACH_SCALE
@pytest.mark.parametrize("size", [64, 128, 256])
def test_key_lists(target, scale, size):
    q, k, v = target.inputs(1, 20, 300, 12, 1, size)
    mask = masks.indices(target.tensor(torch.rand(1, 20, 1, 300).argsort()[..., :150]))
    assert_passes_agree(lambda *qkv: target.attention(*qkv, mask, scale=scale, return_lse=True), q, k, v)
