"""`precision="8bit"`. Tests that take `attend` run on the kernels, and without a GPU on a model of their arithmetic."""

import math
from functools import partial
from typing import NamedTuple

import pytest
import torch

import eight_bit_model
import reference
import spanattn
from activations import LAYERS, dinov2_activations, gpt2_activations
from checks import Target, assert_identical, dirty_allocator, with_nan
from mixed_mask import mixed_mask
from spanattn import masks

ON_NOISE, ON_MODELS = 0.048, 0.04
GPU = Target("cuda", "sm80")


class Form(NamedTuple):
    """One of the 8-bit kernels. Naming the back end takes it for small calls too."""

    backend: str
    has_fp8: bool = True
    tiles: str = ""

    def __call__(self, q, k, v, mask=None, **options):
        return spanattn.attention(q, k, v, mask, backend=self.backend, precision="8bit", return_lse=True, **options)


FORMS = [
    pytest.param(Form("sm90"), id="cuda-sm90", marks=pytest.mark.hopper),
    pytest.param(Form("sm80"), id="cuda-sm80-fp8", marks=pytest.mark.fp8),
    pytest.param(Form("sm80", has_fp8=False), id="cuda-sm80-int8", marks=pytest.mark.gpu),
    pytest.param(Form("sm80", has_fp8=False, tiles="small"), id="cuda-sm80-int8-small", marks=pytest.mark.gpu),
]


def choose(form, monkeypatch):
    monkeypatch.setenv("SPANATTN_FP8", "" if form.has_fp8 else "off")
    monkeypatch.setenv("SPANATTN_SM80_TILES", form.tiles)
    return form


@pytest.fixture(params=FORMS)
def eight_bits(request, monkeypatch):
    return choose(request.param, monkeypatch)


@pytest.fixture(params=["model", *FORMS])
def attend(request, monkeypatch):
    def on_the_model(q, k, v, causal=False):
        out, lse = eight_bit_model.attention(q, k, v, reference.causal(len(q), len(k)) if causal else None)
        return out.to(q.dtype), lse

    def on_the_kernels(q, k, v, causal=False):
        out, lse = choose(request.param, monkeypatch)(q.cuda(), k.cuda(), v.cuda(), masks.causal() if causal else None)
        return out.cpu(), lse.cpu()

    return on_the_model if request.param == "model" else on_the_kernels


def noise(queries, keys, heads=2, size=128, dtype=torch.bfloat16):
    return [torch.randn(tokens, heads, size).to(dtype) for tokens in (queries, keys, keys)]


def error_of(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


def assert_near(got, q, k, v, visible=None, bound=ON_NOISE, **options):
    out, lse = reference.attention(q.double(), k.double(), v.double(), visible, **options)
    has_keys = lse.isfinite()
    assert error_of(got[0], out) <= bound
    assert torch.equal(got[1] == -math.inf, ~has_keys)
    assert not got[0][~has_keys].any()
    assert (got[1] - lse)[has_keys].abs().mean() <= 0.03 + 2e-3 * lse[has_keys].abs().mean()


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("keys", [4000, 131072])
def test_the_error_is_flat_in_the_length(attend, keys, size):
    inputs = noise(32, keys, heads=1 if keys > 4000 else 8, size=size)
    assert_near(attend(*inputs), *inputs)


@pytest.mark.parametrize("layer", LAYERS)
def test_gpt2(attend, layer):
    inputs = [tensor[0] for tensor in gpt2_activations()[layer][:3]]
    tokens = len(inputs[0])
    assert_near(attend(*inputs, causal=True), *inputs, reference.causal(tokens, tokens), ON_MODELS)


@pytest.mark.parametrize("layer", LAYERS)
def test_dinov2(attend, layer):
    inputs = [tensor[0] for tensor in dinov2_activations()[layer]]
    assert_near(attend(*inputs), *inputs, bound=ON_MODELS)


@pytest.mark.parametrize(("value", "dtype"), [(1000, torch.float16), (1e5, torch.bfloat16)])
def test_a_large_constant_value_comes_back(attend, value, dtype):
    q, k, v = noise(16, 4096, dtype=dtype)
    assert torch.equal(attend(q * 0, k, v.fill_(value))[0], v[:16])


@pytest.mark.parametrize("flat", ["q", "k"])
def test_scales_of_zero(attend, flat):
    q, k, v = noise(16, 1000)
    v = v + 1
    v[..., 5] = 0
    out, _ = attend(q * 0, k, v) if flat == "q" else attend(q, k[:1].expand_as(k), v)
    assert not out[..., 5].any()
    assert error_of(out, v.double().mean(0).expand_as(out)) < 4e-3


def test_a_long_sum_keeps_its_bits(attend):
    q, k, v = noise(2, 262144, heads=1, size=16, dtype=torch.float16)
    v = torch.rand_like(v) + 1
    v[:100000] = 1.75  # so that the sum does not cancel on its way
    out, lse = attend(q * 0, k, v)
    assert error_of(out, v.double().mean(0).expand_as(out)) < 5e-3
    assert (lse - math.log(262144)).abs().max() < 0.06


@pytest.mark.parametrize("height", [30, 300])
def test_a_late_tile_far_above_the_rest(attend, height):
    q, k, v = noise(128, 1024)
    q[..., :32] = 4
    k[768:896, :, :32] += height * 128**0.5 / 128
    assert_near(attend(q, k, v), q, k, v, bound=ON_NOISE if height == 30 else 0.5)


def test_shards_with_different_means_merge(attend):
    q, k, v = noise(256, 2048)
    k = k + torch.tensor([2, -2]).repeat_interleave(1024)[:, None, None]
    outs, lses = zip(*(attend(q, *shard) for shard in zip(k.chunk(2), v.chunk(2), strict=True)), strict=True)
    assert_near(spanattn.merge(outs, lses), q, k, v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(("size", "value_size"), [(128, 128), (64, 64), (72, 120), (40, 8)])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_the_gpu_computes_what_the_model_does(eight_bits, dtype, size, value_size, causal):
    q, k, v = GPU.inputs(None, 2500, 2300, 4, 2, size, value_size, dtype)
    out, lse = eight_bits(q, k, v, masks.causal() if causal else None)
    visible = reference.causal(2500, 2300) if causal else None
    modelled, modelled_lse = eight_bit_model.attention(q, k, v, visible, eight_bits.has_fp8)
    assert error_of(out, modelled) < ON_NOISE / 4
    torch.testing.assert_close(lse, modelled_lse, rtol=0, atol=0.1)


def check_mask(eight_bits, inputs, mask, inside=None, **options):
    q, k, v = inputs
    visible = mask.to_dense(q.shape[1], k.shape[1]).cuda()
    if inside is not None:
        q, k, v = with_nan(q, ~inside.any(3)), with_nan(k, ~inside.any(2)), with_nan(v, ~inside.any(2))
    assert spanattn.explain(q, k, v, mask, precision="8bit", backend=eight_bits.backend).precision == "8bit"
    dirty_allocator(q, k, v)
    assert_near(eight_bits(q, k, v, mask, **options), *inputs, visible, scale=options.get("scale"))


MASKS = {
    "function": lambda: masks.from_function(lambda b, h, i, j: ((i - j).abs() < 600) & (j % 3 > 0), 1700, 1700),
    "documents": lambda: masks.documents(torch.arange(1700) // 700),
    "causal": masks.causal,
    "window": lambda: masks.window(200, 31),
    "window-and-prefix": lambda: masks.window(300, 0) | masks.spans([[0, 1700]], [[0, 7]]),
    "blocks": lambda: masks.blocks(torch.rand(4, 14, 14) < 0.3),
    "dense": lambda: masks.dense(torch.rand(1700, 1700) < 0.5),
    "neighborhood": lambda: masks.neighborhood(1700, 4),
    "mixed": lambda: mixed_mask("cuda", 1700)(),
}


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("key_heads", [4, 1])
@pytest.mark.parametrize("name", MASKS)
def test_gpu_masks(eight_bits, name, key_heads, size):
    check_mask(eight_bits, GPU.inputs(1, 1700, 1700, 4, key_heads, size, dtype=torch.bfloat16), MASKS[name]())


@pytest.mark.parametrize("options", [{"out_dtype": torch.float32}, {"scale": -0.09}], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(50, 9000), (4200, 4100), (900, 300)])
def test_gpu_rows_that_are_packed_cut_paired_or_keyless(eight_bits, queries, keys, options):
    mask = masks.causal() if queries != 4200 else masks.padded([queries], [keys])
    check_mask(eight_bits, GPU.inputs(1, queries, keys, 6, 2, 128, dtype=torch.bfloat16), mask, **options)


def test_gpu_padding_reaches_no_scale(eight_bits):
    q_lens, k_lens = [700, 1, 0, 513], [129, 1000, 40, 0]
    inside = reference.padded(q_lens, k_lens, 700, 1000)
    check_mask(eight_bits, GPU.inputs(4, 700, 1000, 4, 2, 128), masks.padded(q_lens, k_lens), inside)


def test_gpu_each_packed_sequence_is_as_if_alone(eight_bits):
    q, k, v = GPU.inputs(None, 160, 160, 4, 4, 128)
    k[:9] *= 50
    for tensor in (q, k, v):
        tensor[140:] = math.nan
    out, lse = eight_bits(q, k, v, masks.packed([0, 9, 140]))
    for own in (slice(0, 9), slice(9, 140)):
        assert_identical((out[own], lse[own]), eight_bits(q[own], k[own], v[own]))
    assert not out[140:].any()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("index", range(3), ids=list("qkv"))
def test_gpu_a_value_that_is_not_finite_shows(eight_bits, index, bad):
    inputs = GPU.inputs(None, 200, 200, 2, 2, 128)
    inputs[index][7, 0, 3] = bad
    out, _ = eight_bits(*inputs)
    assert not out[7, 0, 3].isfinite()
    assert out[:, 1].isfinite().all()


def test_gpu_huge_scores_choose_the_best_key(eight_bits):
    _, k, v = GPU.inputs(None, 500, 500, 2, 2, 128, dtype=torch.bfloat16)
    assert error_of(eight_bits(k * 1e6, k, v)[0], v.double()) < ON_NOISE


def test_gpu_a_huge_token_stride(eight_bits):
    inputs = GPU.inputs(None, 300, 300, 1, 1, 128)
    memory = torch.empty(300, 1 << 23, dtype=inputs[0].dtype, device="cuda")
    views = [memory[:, None, 128 * n : 128 * (n + 1)].copy_(tensor) for n, tensor in enumerate(inputs)]
    assert_identical(eight_bits(*views), eight_bits(*inputs))


def test_gpu_compiled_calls_and_replays_follow_their_inputs(eight_bits):
    inputs = GPU.inputs(1, 600, 600, 2, 2, 128)
    compiled = torch.compile(lambda q, k, v: eight_bits(q, k, v, masks.causal()), fullgraph=True, backend="aot_eager")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = eight_bits(*inputs, masks.causal())
    for gain in (1, 9):
        for tensor in inputs:
            tensor.normal_(gain - 1, gain)
        before = [tensor.clone() for tensor in inputs]
        eager = eight_bits(*inputs, masks.causal())
        graph.replay()
        assert_identical(replayed, eager)
        assert_identical(compiled(*inputs), eager)
        assert_identical(inputs, before)


def test_gpu_chunks(eight_bits):
    q, k, v = GPU.inputs(1, 1000, 3000, 4, 2, 128)
    chunked = partial(
        spanattn.chunked_attention, q, k.chunk(3, 1), v.chunk(3, 1), masks.causal(), backend=eight_bits.backend
    )
    got = chunked(precision="8bit", return_lse=True)
    assert_near(got, q, k, v, reference.causal(1000, 3000).cuda())
    assert not torch.equal(got[0], chunked())


def test_where_no_kernel_has_eight_bits_the_result_is_exact(target):
    inputs = target.inputs(1, 40, 50, size=136)
    assert spanattn.explain(*inputs, precision="8bit", backend=target.backend).precision == "full"
    assert_identical([target.attention(*inputs, precision="8bit")], [target.attention(*inputs)])


def test_a_call_that_needs_gradients_raises(target):
    q, k, v = target.inputs(1, 8, 8)
    with pytest.raises(ValueError, match=r"8bit.*gradients"):
        target.attention(q, k, v.requires_grad_(), precision="8bit")
    with pytest.raises(ValueError, match=r"8bit.*gradients"):
        spanattn.chunked_attention(q, [k], [v], precision="8bit")
    with torch.no_grad():
        assert target.attention(q, k, v, precision="8bit").isfinite().all()


def test_an_unknown_precision_names_the_choices():
    with pytest.raises(ValueError, match=r"precision.*full.*8bit"):
        spanattn.attention(*noise(4, 4), precision="fp8")
