"""Heads of up to 576 and 512, whose values may be the beginning of their keys."""

import math

import pytest
import torch

import reference
import spanattn
from checks import Expected, Results, assert_identical
from paged_cache import Cache, cumulative
from spanattn import masks

pytestmark = pytest.mark.filterwarnings("ignore:spanattn falls back.*backward")
SIZES = [(576, 512, True), (512, 512, False), (320, 256, True)]
SIZE_IDS = ["latent", "own-values", "narrower"]


def inputs(target, batch, queries, keys, heads, key_heads=1, sizes=SIZES[0], dtype=None):
    size, value_size, is_latent = sizes
    q, k, v = target.inputs(batch, queries, keys, heads, key_heads, size, value_size, dtype)
    return q, k, k[..., :value_size] if is_latent else v


def check(target, q, k, v, mask=None, visible=None, unit_normal=True, **options):
    results = target.run(q, k, v, mask, **options)
    plain = {name: value for name, value in options.items() if name in ("scale", "softcap", "sinks")}
    Expected(q, k, v, visible, **plain).assert_matches(results, unit_normal=unit_normal)
    return results


@pytest.mark.parametrize("sizes", SIZES, ids=SIZE_IDS)
@pytest.mark.parametrize(("queries", "heads", "key_heads"), [(1, 16, 1), (2, 128, 1), (3, 14, 2), (70, 3, 1)])
def test_a_causal_batch_of_any_shape(target, sizes, queries, heads, key_heads):
    lengths = [0, 64, 131, 200]
    q, k, v = inputs(target, 4, queries, 200, heads, key_heads, sizes)
    visible = reference.padded([queries] * 4, lengths, queries, 200, reference.causal)
    expected = Expected(q, k, v, visible)
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = math.nan
    expected.assert_matches(target.run(q, k, v, masks.padded(k_lens=target.tensor(lengths)) & masks.causal()))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_widest_heads_have_gradients(cpu, dtype):
    cpu.check(*cpu.inputs(1, 40, 150, 2, 1, 576, 512, dtype), masks.causal(), reference.causal(40, 150))


@pytest.mark.parametrize("is_latent", [True, False])
@pytest.mark.parametrize(("page_size", "first"), [(64, None), (16, None), (128, [5, 0, 70]), (1, None)])
@pytest.mark.parametrize("heads", [16, 40])
def test_pages_among_nan(target, page_size, first, is_latent, heads):
    cache = Cache(target, [1, 330, 129], page_size, 1, 576, 512, first=first)
    v, values = (cache.k[..., :512], cache.keys[..., :512]) if is_latent else (cache.v, cache.values)
    q, mask = target.randn(3, 2, heads, 576), masks.padded(k_lens=target.tensor(cache.lengths)) & masks.window(200, 0)
    expected = Expected(q, cache.keys, values, cache.visible(2, reference.window(200, 0)))
    expected.assert_matches(target.run(q, cache.k, v, mask, **cache.arguments))


def test_prefill_and_decoding_in_one_packed_batch(target):
    cache, cu_q = Cache(target, [150, 90, 0, 300], 64, 1, 576), cumulative([1, 90, 2, 3])
    q, (cu_k, keys, _) = target.randn(cu_q[-1], 8, 576), cache.packed()
    expected = Expected(q, keys, keys[..., :512], reference.packed(cu_q, cu_k, cu_q[-1], cu_k[-1], reference.causal))
    mask = masks.packed(target.tensor(cu_q), target.tensor(cu_k)) & masks.causal()
    expected.assert_matches(target.run(q, cache.k, cache.k[..., :512], mask, **cache.arguments))


@pytest.mark.parametrize("sizes", SIZES[:2], ids=SIZE_IDS[:2])
def test_spans_and_blocks(target, sizes):
    keep, queries, keys = torch.rand(3, 5) < 0.5, [[10, 70], [100, 290]], [[0, 33], [200, 420]]
    mask = masks.blocks(keep.to(target.device), 100) | masks.spans(target.tensor(queries), target.tensor(keys))
    visible = reference.blocks(keep, 100, 100, 300, 450) | reference.spans(queries, keys, None, 300, 450)
    check(target, *inputs(target, 1, 300, 450, 2, sizes=sizes), mask, visible)


@pytest.mark.parametrize(("queries", "mask_heads"), [(1, 1), (5, 1), (5, 12), (80, 1)])
def test_a_dense_mask_with_heads_side_by_side(target, queries, mask_heads):
    visible = torch.rand(2, mask_heads, queries, 260) < 0.3
    visible[..., 64:128] = False
    check(target, *inputs(target, 2, queries, 260, 12), masks.dense(visible.to(target.device)), visible)


@pytest.mark.parametrize("scale", [0.1, 0.0, -0.05])
def test_softcap_sinks_and_a_wide_result(target, scale):
    options = {"scale": scale, "softcap": 4.0, "sinks": target.randn(6, dtype=torch.float32) + 3}
    results = check(target, *inputs(target, 2, 3, 700, 6), out_dtype=torch.float32, **options)
    assert results.out.dtype == torch.float32


@pytest.mark.parametrize("height", [60, 3000, 200_000])
def test_scores_that_rise_from_tile_to_tile(target, height):
    q, k, v = inputs(target, 1, 2, 450, 20, dtype=torch.bfloat16)
    q[..., 512:] = 0
    q[:, :, ::2, 512] = 24  # so that only every other row's rise
    k[0, :, 0, 512] = torch.linspace(0, height, 450)
    check(target, q, k, v, unit_normal=False)


def test_deterministic_results_do_not_depend_on_the_batch(native):
    q, k, v = inputs(native, 3, 2, 2500, 16)
    lengths = native.tensor([2500, 900, 2100])
    together = native.run(q, k, v, masks.padded(k_lens=lengths), deterministic=True)
    alone = native.run(q[2:], k[2:], v[2:], masks.padded(k_lens=lengths[2:]), deterministic=True)
    assert_identical([tensor[2:] for tensor in together[:2]], alone[:2])


@pytest.mark.parametrize(("size", "value_size"), [(64, 512), (32, 72)])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_split_cache(target, size, value_size, queries):
    cache = Cache(target, [70, 200], 16, 2, size, value_size)
    q, mask = target.randn(2, queries, 6, size + value_size), masks.padded(k_lens=cache.lengths)
    expected = Expected(q, torch.cat([cache.values, cache.keys], -1), cache.values, cache.visible(queries))
    expected.assert_matches(target.run(q, cache.k, cache.v, mask, cache_layout="split", **cache.arguments))


def test_a_split_cache_must_add_up_and_has_no_gradients():
    q, k, v = torch.randn(4, 2, 24), torch.randn(9, 2, 8), torch.randn(9, 2, 16)
    with pytest.raises(ValueError, match="must add up to q's, 24"):
        spanattn.attention(q, v, v, cache_layout="split")
    with pytest.raises(ValueError, match="forward only"):
        spanattn.attention(q.requires_grad_(), k, v, cache_layout="split")


@pytest.mark.parametrize("sizes", SIZES[:2], ids=SIZE_IDS[:2])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads"), [(1, 1, 20000, 16), (150, 2, 330, 40), (1, 1100, 1100, 9), (1, 70, 5000, 2)]
)
def test_cut_keys_and_many_jobs_for_each_block(gpu, sizes, batch, queries, keys, heads):
    q, k, v = inputs(gpu, batch, queries, keys, heads, sizes=sizes, dtype=torch.bfloat16)
    lengths = [keys - 7 * row % keys for row in range(batch)]
    mask = masks.padded([queries] * batch, gpu.tensor(lengths)) & masks.causal()
    visible = reference.padded([queries] * batch, lengths, queries, keys, reference.causal)
    first = gpu.run(q, k, v, mask)
    for row in range(0, batch, 10):  # the reference copies the keys for every head
        rows = slice(row, row + 10)
        Expected(q[rows], k[rows], v[rows], visible[rows]).assert_matches(Results(first.out[rows], first.lse[rows]))
    assert_identical(first, gpu.run(q, k, v, mask))


def test_gradients_follow_a_native_forward_pass(gpu):
    q, k, v = gpu.inputs(1, 90, 200, 4, 2, 512, 512)
    gpu.check(q, k, v, masks.causal(), reference.causal(90, 200))
