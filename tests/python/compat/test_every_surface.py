"""What holds for all the functions: no wait, one graph, and indifference to torch's defaults."""

import importlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from checks import assert_identical
from spanattn import masks
from spanattn.cli.bench.workloads import workloads
from spanattn.compat import colossalai, diffusers, flash_attn, flash_attn_interface, flash_mla, lightx2v, magi, sdpa
from spanattn.compat.flash_attn.flash_attn_interface import _flash_attn_varlen_backward, _flash_attn_varlen_forward
from spanattn.compat.transformers import attention_forward
from surfaces import CPU, Place, defaults, on_each_device

TOKENS = 256


def calls(place):
    """Functions without arguments, by name. Their tensors are made here."""
    q, k, v = qkv = place.inputs(None, TOKENS, TOKENS, 2, 2)
    batched = [tensor[None] for tensor in qkv]
    heads_first = [tensor.transpose(1, 2) for tensor in batched]
    cu, host_cu, used = place.integers([0, 100, TOKENS]), torch.tensor([0, 100, TOKENS]), place.integers([50, 120])
    lengths, ranges = (cu, cu, TOKENS, TOKENS), place.integers([[0, 100], [100, TOKENS]])
    pages, table = k.view(4, 64, 2, 64), place.integers([[0, 1, 0], [3, 2, 1]])
    step = (q[:2, None], place.randn(4, 64, 2, 64), place.randn(4, 64, 2, 64), k[:2, None], v[:2, None])
    rotary = place.randn(2, 128, 16).unbind()
    valid = torch.arange(TOKENS, device=place.device)[None] >= 30
    padded = colossalai.ColoAttention.prepare_attn_kwargs((1, 1, TOKENS, TOKENS), q.dtype, q.device, valid)
    keep, module = torch.eye(2, device=place.device), torch.nn.Identity()
    neighborhood, operator = lightx2v.OriginalNbhdAttnWeight(), lightx2v.SparseOperator()

    def private_passes():
        out, lse, *_ = _flash_attn_varlen_forward(*qkv, *lengths, 0.0, None, True)
        dq, dk, dv = (torch.empty_like(tensor) for tensor in qkv)
        _flash_attn_varlen_backward(v, *qkv, out, lse, dq, dk, dv, *lengths, 0.0, None, True, -1, -1, 0.0, None, False)
        return out, lse, dk, dv

    def ring():
        part = lightx2v.ring_attn_sub(*batched)
        return lightx2v.update_out_and_lse(*lightx2v.update_out_and_lse(None, None, *part), *part)

    def flex():
        out, meta = magi.flex_flash_attn_func(*qkv, ranges, ranges, return_max_logits=True)
        return out, meta.lse, meta.max_logits

    return {
        "flash": lambda: flash_attn.flash_attn_func(*batched, window_size=(9, 0), return_attn_probs=True),
        "flash-varlen": lambda: flash_attn.flash_attn_varlen_func(*qkv, host_cu, host_cu, 1, 1, causal=True),
        "flash-paged": lambda: flash_attn.flash_attn_varlen_func(q, pages, pages, *lengths, block_table=table),
        "flash-cache": lambda: flash_attn.flash_attn_with_kvcache(
            *step, *rotary, used, None, [3, 0], table, causal=True
        ),
        "flash-3-cache": lambda: flash_attn_interface.flash_attn_with_kvcache(
            *step, cache_seqlens=70, page_table=table, attention_chunk=48
        ),
        "flash-private": private_passes,
        "flash-3-chunks": lambda: flash_attn_interface.flash_attn_func(*batched, attention_chunk=48),
        "flash-3-used": lambda: flash_attn_interface.flash_attn_varlen_func(*qkv, *lengths, used, [60, 130]),
        "flash-mla": lambda: flash_mla.flash_attn_varlen_func(*qkv, *lengths, causal=True),
        "magi": flex,
        "colossalai": lambda: colossalai.ColoAttention.attention(*heads_first, **padded),
        "lightx2v": lambda: lightx2v.attention(q=q, k=k, v=v, cu_seqlens_q=host_cu, cu_seqlens_kv=host_cu),
        "lightx2v-neighborhood": lambda: neighborhood.apply(*qkv),
        "lightx2v-sparse": lambda: operator(*qkv, keep),
        "lightx2v-padded": lambda: lightx2v.PaddedAttnWeight().apply(*batched, [100], used[:1]),
        "lightx2v-ring": ring,
        "sdpa": lambda: sdpa.scaled_dot_product_attention(*heads_first, is_causal=True),
        "transformers": lambda: attention_forward(module, *heads_first, valid, sliding_window=9)[0],
        "diffusers": lambda: diffusers.attention_backend(*batched, valid),
    }


def results_of(call):
    results = call()
    return results if isinstance(results, tuple) else (results,)


NAMES = list(calls(CPU))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_no_call_waits_for_the_device(name):
    call = calls(Place("cuda", torch.bfloat16))[name]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = results_of(call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results[0].isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_compiles_to_one_graph_unless_private(name):
    call = calls(CPU)[name]
    compiled = torch.compile(call, fullgraph=name != "flash-private", backend="eager")
    assert_identical(results_of(compiled), results_of(call))


@on_each_device
@pytest.mark.parametrize("name", NAMES)
def test_torch_s_defaults_change_nothing(device, name):
    call = calls(Place(device, torch.float16))[name]
    with defaults(torch.bfloat16, "meta" if device == "cpu" else device):
        results = results_of(call)
    torch.testing.assert_close(results, results_of(call), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flash", "sdpa", "lightx2v-neighborhood"])
def test_masks_of_plain_numbers_are_built_once(name, monkeypatch):
    call = calls(CPU)[name]
    first = results_of(call)
    monkeypatch.setattr(masks.Mask, "__init__", lambda *_: pytest.fail("a mask was built again"))
    assert_identical(results_of(call), first)


def test_the_timing_script_compares_like_with_like(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    script, names = importlib.import_module("time_compat"), set()
    for workload in workloads(torch.device("cpu")):
        if workload.name in script.ROWS:
            problem = replace(workload, shape=replace(workload.shape, queries=1200, keys=1200)).build(
                torch.device("cpu")
            )
            for name, call, native in script.surfaces(problem):
                got, expected = results_of(call)[0], results_of(native)[0]
                got = got.transpose(1, 2) if name in ("sdpa", "colossalai") else got
                torch.testing.assert_close(got.flatten(), expected.flatten(), rtol=0.01, atol=0.01)
                names.add(name)
    assert names >= {name for row in script.ROWS.values() for name in row}
