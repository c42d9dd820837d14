import math

import pytest
import torch

import reference
from checks import Expected, Results, Target, assert_l2_close
from paged_cache import Cache, cumulative
from spanattn.compat.vllm_flash_attn import flash_attn_varlen_func, is_fa_version_supported
from surfaces import CPU, CU_K, CU_Q, everywhere, from_flash_lse, packed_cells

# A decoding step, a chunk of a prefill, a whole prefill, and a sequence that only pads a graph's batch.
QUERIES, KEYS = [1, 40, 23, 0], [90, 70, 23, 0]


def step(place, page_size=16):
    cache = Cache(Target(place.device, ""), KEYS, page_size, size=64, dtype=place.dtype)
    arguments = {"cu_seqlens_q": place.integers(cumulative(QUERIES)), "seqused_k": place.integers(KEYS)}
    arguments |= {"max_seqlen_q": 40, "max_seqlen_k": 90, "block_table": cache.table}
    return place.randn(sum(QUERIES) + 3, 4, 64), cache, arguments


def expected_of(q, cache, rule, queries=QUERIES, **options):
    cu_k, k, v = cache.packed()
    return Expected(q, k, v, reference.packed(cumulative(queries), cu_k, len(q), len(k), rule), **options)


@everywhere
@pytest.mark.parametrize("page_size", [16, None])
def test_prefill_and_decoding_in_one_call(place, page_size):
    q, cache, arguments = step(place, page_size)
    out, sinks, unread = torch.full_like(q, math.nan), place.randn(4), torch.ones((), device=q.device).expand(4, 2)
    arguments |= {"causal": True, "window_size": [30, 0], "softcap": 5.0, "s_aux": sinks, "fa_version": 3}
    arguments |= {"q_descale": unread, "k_descale": unread, "v_descale": unread, "return_softmax_lse": True}
    got, lse = flash_attn_varlen_func(q, cache.k, cache.v, **arguments, out=out)
    assert got is out
    expected_of(q, cache, reference.window(30, 0), softcap=5.0, sinks=sinks).assert_matches(Results(out, lse.mT))


@everywhere
def test_packed_keys_with_the_arguments_in_their_positions(place):
    q, k, v = place.inputs(None, CU_Q[-1], CU_K[-1])
    front = (130, place.integers(CU_Q), 150, place.integers(CU_K), None, None, 0.0, 0.2, True)
    out, lse = flash_attn_varlen_func(q, k, v, *front, None, 0.0, None, False, False, None, True)
    Expected(q, k, v, packed_cells(reference.causal), scale=0.2).assert_matches(Results(out, from_flash_lse(lse)))


@pytest.mark.gpu
def test_one_graph_serves_any_mix_of_prefill_and_decoding():
    place = CPU._replace(device="cuda", dtype=torch.bfloat16)
    q, cache, arguments = step(place)
    out, graph = torch.empty_like(q), torch.cuda.CUDAGraph()
    flash_attn_varlen_func(q, cache.k, cache.v, **arguments, causal=True, out=out)
    with torch.cuda.graph(graph):
        flash_attn_varlen_func(q, cache.k, cache.v, **arguments, causal=True, out=out)
    for queries in (QUERIES, [1, 1, 1, 0], [60, 1, 6, 0]):
        arguments["cu_seqlens_q"].copy_(place.integers(cumulative(queries)))
        graph.replay()
        assert_l2_close(out, expected_of(q, cache, reference.causal, queries).exact.out, out.dtype)


def test_latent_cache_with_q_v():
    q, cache, arguments = step(CPU)
    v, k = cache.k.split([48, 16], -1)
    out = flash_attn_varlen_func(q[..., 48:], k, v, **arguments, q_v=q[..., :48], softmax_scale=0.125, causal=True)
    cache.values = cache.keys[..., :48]
    assert_l2_close(out, expected_of(q, cache, reference.causal).exact.out, out.dtype)


def test_float8_packed_keys():
    stored = [tensor.to(torch.float8_e4m3fn) for tensor in CPU.inputs(None, 30, 30)]
    out = flash_attn_varlen_func(*stored, 30, [0, 30], 30, [0, 30], k_descale=torch.full((1, 2), 2.0))
    assert_l2_close(out, reference.attention(*(t.double() for t in stored), scale=0.25)[0], torch.bfloat16)


@everywhere
def test_a_float8_cache(place):
    q, cache, arguments = step(place)
    k, v = (tensor.to(torch.float8_e4m3fn) for tensor in (cache.k, cache.v))
    cache.keys, cache.values = (t.to(k.dtype).to(t.dtype) * by for t, by in ((cache.keys, 0.5), (cache.values, 4)))
    k_descale, v_descale = (torch.tensor(by, device=q.device).expand(4, 2) for by in (0.5, 4.0))
    out = flash_attn_varlen_func(q, k, v, **arguments, causal=True, k_descale=k_descale, v_descale=v_descale)
    assert_l2_close(out, expected_of(q, cache, reference.causal).exact.out, out.dtype)


def test_a_rank_s_share_of_the_keys_is_right_or_raises():
    q, cache, arguments = step(CPU)
    arguments |= {"cp_world_size": 2, "cp_rank": 1, "cp_tot_seqused_k": 2 * arguments["seqused_k"]}
    out = flash_attn_varlen_func(q, cache.k, cache.v, **arguments)
    assert_l2_close(out, expected_of(q, cache, reference.everything).exact.out, out.dtype)
    with pytest.raises(NotImplementedError, match="cp_world_size is 2"):
        flash_attn_varlen_func(q, cache.k, cache.v, **arguments, causal=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_k": cumulative(KEYS)}, "either cu_seqlens_k"),
        ({"seqused_k": None}, "either cu_seqlens_k"),
        ({"seqused_k": KEYS[:3]}, r"seqused_k has shape \[3\]"),
        ({"seqused_k": [90, -1, 23, 0]}, "cu_seqlens_k"),
        ({"seqused_k": [90, 70, 60, 0]}, "page"),
        ({"fa_version": 4}, "fa_version is 4"),
    ],
)
def test_bad_input(change, message):
    q, cache, arguments = step(CPU)
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(q, cache.k, cache.v, **arguments | change)


def test_versions():
    assert [is_fa_version_supported(version) for version in (2, 3, 4)] == [True, True, False]
