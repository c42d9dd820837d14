"""`masks.indices`: each query lists its keys."""

import math
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close, with_nan
from paged_cache import Cache, cumulative
from spanattn import masks
from stored_keys import as_plain, counts_of, random_lists


def check(target, q, k, v, lists, rest=None, visible=True, gradients=True, unit_normal=True, **options):
    """Keys that no query sees hold NaN."""
    dout = target.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype) if gradients else None
    plain = as_plain(lists, k.shape[-3], q.shape[-2], visible)
    expected = Expected(q, k, v, dout=dout, **plain, **options)
    is_latent = v.data_ptr() == k.data_ptr()
    unseen = ~plain["visible"].any(2).any(1, keepdim=True).expand(k.shape[:-3].numel(), 1, -1)
    k = with_nan(k, unseen)
    v = k[..., : v.shape[-1]] if is_latent else with_nan(v, unseen)
    mask = masks.indices(lists) if rest is None else masks.indices(lists) & rest
    results = target.run(q, k, v, mask, dout=dout, **options)
    expected.assert_matches(results, unit_normal=unit_normal)
    return results


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (256, 256), (192, 128), (20, 36)])
@pytest.mark.parametrize(("heads", "key_heads", "list_heads"), [(2, 2, 2), (12, 3, 1), (40, 2, 2), (70, 1, 1)])
def test_both_passes(target, size, value_size, heads, key_heads, list_heads):
    lists = random_lists(2, 5, list_heads, 150, keys=400, device=target.device)
    check(target, *target.inputs(2, 5, 400, heads, key_heads, size, value_size), lists)


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_dtype_with_softcap_and_sinks(native, dtype):
    lists = random_lists(7, 1, 200, keys=300, device=native.device).long()
    options = {"softcap": 3.0, "sinks": native.randn(8, dtype=torch.float32), "scale": -0.2}
    check(native, *native.inputs(None, 7, 300, 8, 2, dtype=dtype), lists, **options)


@pytest.mark.parametrize("is_latent", [True, False])
@pytest.mark.parametrize(("heads", "length"), [(128, 130), (16, 64), (5, 1), (64, 700)])
def test_latent_heads(target, heads, length, is_latent):
    q, k, v = target.inputs(None, 4, 900, heads, 1, 576, 512)
    lists = random_lists(4, 1, length, keys=900, device=target.device)
    check(target, q, k, k[..., :512] if is_latent else v, lists, gradients=False)


@pytest.mark.parametrize("shape", [(3, 1, 0), (0, 1, 5)])
def test_nothing_is_listed(target, shape):
    q, k, v = target.inputs(None, shape[0], 9)
    results = target.run(q, k, v, masks.indices(target.tensor(0).expand(shape)), dout=torch.ones_like(q))
    assert (results.lse == -math.inf).all()
    assert not any(tensor.any() for tensor in (results.out, *results[2:]))


def test_lengths_and_a_window_hide_listed_keys(target):
    q_lens, k_lens = [20, 7, 0], [100, 31, 50]
    rest = masks.padded(target.tensor(q_lens), target.tensor(k_lens)) & masks.window(40, 0)
    visible = reference.padded(q_lens, k_lens, 20, 100, reference.window(40, 0))
    lists = random_lists(20, 1, 90, keys=100, device=target.device)  # shared by the batch
    check(target, *target.inputs(3, 20, 100, 4, 2), lists, rest, visible)


def test_packed_sequences_hide_each_others_keys(target):
    cu_q, cu_k = [0, 4, 4, 15], [0, 60, 70, 140]
    rest = masks.causal() & masks.packed(target.tensor(cu_q), target.tensor(cu_k))
    lists = random_lists(17, 2, 100, keys=150, device=target.device)
    visible = reference.packed(cu_q, cu_k, 17, 150, reference.causal)
    check(target, *target.inputs(None, 17, 150, 4, 2), lists, rest, visible)


@pytest.mark.parametrize("size", [128, 576])
@pytest.mark.parametrize("is_packed", [False, True])
def test_pages(target, size, is_packed):
    cache = Cache(target, [100, 333, 1], 16, 1, size, min(size, 512), first=[3, 0, 20])
    q, keys, values = target.randn(3, 2, 8, size), cache.keys, cache.values
    rest, visible = masks.padded(k_lens=target.tensor(cache.lengths)), cache.visible(2)
    if is_packed:
        q, cu_q, (cu_k, keys, values) = q.flatten(0, 1), cumulative([2] * 3), cache.packed()
        rest, visible = masks.packed(cu_q, target.tensor(cu_k)), reference.packed(cu_q, cu_k, 6, cu_k[-1])
    lists = random_lists(*q.shape[:-2], 1, 300, keys=keys.shape[-3], device=target.device)
    expected = Expected(q, keys, values, **as_plain(lists, keys.shape[-3], 8, visible))
    expected.assert_matches(target.run(q, cache.k, cache.v, masks.indices(lists) & rest, **cache.arguments))


def test_gradients_under_a_sink_are_as_accurate_as_on_noise(native):
    q, k, v = native.inputs(None, 96, 200, 4, 1, 64, dtype=torch.bfloat16)
    q[..., 0], k[..., 0], k[0, :, 0] = 8, 0, 12
    lists = torch.randint(1, 200, (96, 1, 100), device=native.device).index_fill(2, native.tensor([50]), 0)
    dout = torch.randn_like(q)
    exact = Expected(q, k, v, dout=dout, **as_plain(lists, 200, 4)).exact
    for got, wanted in zip(native.run(q, k, v, masks.indices(lists), dout=dout)[2:], exact[2:], strict=True):
        assert (got.double() - wanted).norm() <= 5e-3 * wanted.norm()


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "size"), [(1, 128), (12, 256), (260, 64)])
@pytest.mark.parametrize("softcap", [0.0, 1e12])
def test_huge_scores_give_one_key_all_the_weight_in_both_passes(cpu, dtype, heads, size, softcap):
    """That takes the same bits in both passes' scores."""
    q, k, v = cpu.inputs(None, 6, 300, heads, 1, size, dtype=dtype)
    lists, dout = torch.rand(6, 1, 300).argsort()[..., :150], torch.randn_like(q)
    options = {"dout": dout, "scale": 1e7, "softcap": softcap}
    results = cpu.run(q, k, v, masks.indices(lists), **options)
    assert_l2_close(results.dv, Expected(q, k, v, **as_plain(lists, 300, heads), **options).exact.dv, dtype, "dv")
    assert not results.dq.any()
    assert not results.dk.any()


def test_the_gradient_of_lse_and_of_the_sinks(native):
    (q, k, v), lists = native.inputs(1, 30, 90, 4, 2), random_lists(30, 1, 40, keys=90, device=native.device)
    sinks = native.randn(4, dtype=torch.float32).requires_grad_()
    leaves = [q.requires_grad_(), sinks]
    both = (
        native.attention(q, k, v, masks.indices(lists), sinks=sinks, return_lse=True),
        reference.attention(q.double(), k.double(), v.double(), sinks=sinks, **as_plain(lists, 90, 4)),
    )
    got, wanted = (torch.autograd.grad(out.double().sum() + lse[:, 1:].sum(), leaves) for out, lse in both)
    for own, exact in zip(got, wanted, strict=True):
        assert_l2_close(own, exact.double(), torch.bfloat16)


@pytest.mark.parametrize("size", [128, 576])
@pytest.mark.parametrize(("queries", "length"), [(1, 5000), (700, 200)])
def test_cut_lists_and_many_jobs_for_each_block(gpu, size, queries, length):
    q, k, _ = gpu.inputs(None, queries, 3000, 16, 1, size, dtype=torch.bfloat16)
    lists = torch.randint(-300, 3000, (queries, 1, length), device="cuda")
    lists[::3, :, length // 2 :] = -1
    first = check(gpu, q, k, k[..., :512], lists, gradients=size <= 256)
    assert_identical(first[:2], gpu.run(q, k, k[..., :512], masks.indices(lists))[:2])


@pytest.mark.parametrize(("size", "value_size"), [(100, 44), (256, 250), (576, 512)])
def test_cut_lists_of_several_rows_and_key_heads(gpu, size, value_size):
    lists = random_lists(2, 3, 2, 1500, keys=2000, device="cuda")
    check(gpu, *gpu.inputs(2, 3, 2000, 140, 2, size, value_size), lists, gradients=size <= 256)


@pytest.mark.filterwarnings("ignore:spanattn falls back")
def test_deterministic_gradients_repeat(target):
    (q, k, v), lists = target.inputs(1, 200, 50, 4, 1), random_lists(200, 1, 64, keys=50, device=target.device)
    dout = torch.randn_like(q)
    assert_identical(*(target.run(q, k, v, masks.indices(lists), dout=dout, deterministic=True) for _ in range(2)))


def test_the_work_follows_the_lists_and_not_the_keys(target):
    q, k = target.randn(3, 4, 32), target.randn(1, 1, 32).expand(2**31 - 1, 1, 32)
    lists = target.tensor([[[0, 2**31 - 2]]] * 3)
    with FlopCounterMode(display=False) as counter:
        out = target.attention(q, k, k, masks.indices(lists))
    torch.testing.assert_close(out, k[:3].expand_as(out))
    assert counter.get_total_flops() == 2 * 3 * 4 * 2 * 64


def test_an_index_past_the_keys_is_reported_and_spoils_only_its_query(target):
    (q, k, v), lists = target.inputs(2, 4, 50), random_lists(2, 4, 2, 70, keys=50, device=target.device).long()
    sound = target.attention(q, k, v, masks.indices(lists))
    lists[1, 2, 1, 69] = 2**32 + 3
    message = "indices lists 4294967299 for query 2 of batch row 1, but there are 50 keys"
    with pytest.raises(ValueError, match=message):
        target.attention(q, k, v, masks.indices(lists.cpu()))
    if q.is_cuda:
        out = target.attention(q, k, v, masks.indices(lists))
        with pytest.raises(ValueError, match=message):
            spanattn.check()
        sound[1, 2] = math.nan
        torch.testing.assert_close(out, sound, equal_nan=True)


LISTS = torch.zeros(4, 1, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: masks.indices(LISTS[:, 0]), {}, ValueError, r"shape \[4, 3\]"),
        (lambda: masks.indices(LISTS[:3]), {}, ValueError, "with 4 queries"),
        (lambda: masks.indices(LISTS.expand(4, 4, 3)), {}, ValueError, "one for each of k's 2"),
        (lambda: masks.indices(LISTS.float()), {}, TypeError, "must hold integers"),
        (lambda: masks.indices(LISTS) | masks.causal(), {}, ValueError, "holds masks.indices"),
        (lambda: masks.indices(LISTS) & masks.indices(LISTS), {}, ValueError, "only with packed, padded"),
        (lambda: masks.indices(LISTS) & masks.dense([True] * 4), {}, ValueError, "only with packed, padded"),
        (lambda: masks.indices(LISTS), {"bias": torch.zeros(4)}, ValueError, "bias with indices"),
        (lambda: masks.indices(LISTS), {"dropout_p": 0.1}, ValueError, "dropout_p with indices"),
    ],
)
def test_what_is_refused(make, options, error, message):
    q, k = torch.zeros(4, 4, 8), torch.zeros(4, 2, 8)
    with pytest.raises(error, match=message):
        spanattn.attention(q, k, k, make(), **options)


def test_chunks_are_refused():
    q = torch.zeros(4, 1, 8)
    with pytest.raises(ValueError, match=r"only spanattn\.attention takes"):
        spanattn.chunked_attention(q, [q], [q], masks.indices(LISTS))


def test_it_can_be_drawn_pickled_and_explained():
    lists = random_lists(2, 6, 2, 9, keys=20)
    mask = pickle.loads(pickle.dumps(masks.indices(lists) & masks.causal()))
    assert torch.equal(mask.to_dense(6, 20), (counts_of(lists, 20, 2) > 0) & reference.causal(6, 20))
    assert mask.to_text(6, 20, width=5)
    explanation = spanattn.explain(torch.zeros(2, 6, 2, 8), *[torch.zeros(2, 20, 2, 8)] * 2, mask)
    assert (explanation.backend, explanation.backward_backend, explanation.plan_bytes) == ("cpu", "cpu", 0)
    assert explanation.partial_tiles == 2 * 6 * 2


def test_compiled_code_and_a_later_write_to_the_lists(target):
    (q, k, v), lists = target.inputs(1, 6, 40), random_lists(6, 1, 20, keys=40, device=target.device)
    expected = Expected(q, k, v, dout=torch.ones_like(q), **as_plain(lists, 40, 2)).exact
    torch.compiler.reset()
    attend = torch.compile(
        lambda *a: target.attention(*a[:3], masks.indices(a[3])), backend="aot_eager", fullgraph=True
    )
    out = attend(q, k.requires_grad_(), v, lists)
    lists.zero_()
    assert_l2_close(out, expected.out, q.dtype)
    assert_l2_close(torch.autograd.grad(out.sum(), k)[0], expected.dk, q.dtype, "dk")
