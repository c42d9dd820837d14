"""Peers that are installed apart from PyTorch."""

import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spanattn.cli.bench.patterns import BLOCK, Band, Blocks, Listed
from spanattn.cli.bench.peers.limits import refuse_if, require_band, require_half_on_gpu, require_one_length
from spanattn.cli.bench.problem import Contender, Problem, Unsupported
from spanattn.cli.bench.stored import is_latent

_FULL, _CAUSAL, _BICAUSAL = 0, 1, 3  # MagiAttention's kinds of slice


def flash_attention_2(problem: Problem) -> Contender:
    refuse_if(problem.shape.head_size != problem.shape.value_size, "needs one head size")
    return _flash_attention("flash_attn", problem, dropout_p=problem.dropout_p)


def flash_attention_3(problem: Problem) -> Contender:
    refuse_if(problem.dropout_p, "has no dropout")
    return _flash_attention("flash_attn_interface", problem)


def flash_attention_4(problem: Problem) -> Contender:
    refuse_if(problem.dropout_p, "has no dropout")
    return _flash_attention("flash_attn.cute", problem)


def magi(problem: Problem) -> Contender:
    require_half_on_gpu(problem)
    shape = problem.shape
    refuse_if(problem.dropout_p, "has no dropout")
    refuse_if(shape.head_size != shape.value_size or shape.head_size > 128, "needs one head size, at most 128")
    call = partial(
        importlib.import_module("magi_attention.functional").flex_flash_attn_func,
        *(t.flatten(0, 1) for t in (problem.q, problem.k, problem.v)),
        **magi_slices(problem),
        softmax_scale=problem.scale,
        deterministic=problem.deterministic,
        auto_range_merge=isinstance(problem.pattern, Blocks),
    )
    return Contender(_output_of(call), lambda out: out.unflatten(0, (shape.batch, -1)))


def flash_mla(problem: Problem) -> Contender:
    q, pattern, stored, shape = problem.q, problem.pattern, problem.stored, problem.shape
    refuse_if(not is_latent(problem.k, problem.v), "is timed on latent keys only")
    module = importlib.import_module("flash_mla")
    if stored is None:
        if not isinstance(pattern, Listed) or shape.batch != 1:
            raise Unsupported("needs a cache, or lists in one sequence")
        arguments = (q[0], problem.k[0], pattern.chosen[0], problem.scale or shape.head_size**-0.5, shape.value_size)
        return Contender(_output_of(partial(module.flash_mla_sparse_fwd, *arguments)), lambda out: out[None])
    decode = partial(
        module.flash_mla_with_kvcache,
        q,
        head_dim_v=shape.value_size,
        tile_scheduler_metadata=module.get_mla_metadata()[0],
        softmax_scale=problem.scale,
    )
    if isinstance(pattern, Listed):
        slots = pattern.chosen[:, :, 0] + shape.keys * torch.arange(shape.batch, device=q.device).int()[:, None, None]
        pages = stored.k.view(-1, math.gcd(shape.keys, 64), *stored.k.shape[2:])
        return Contender(_output_of(partial(decode, pages, None, None, is_fp8_kvcache=True, indices=slots)))
    band = require_band(problem)
    return Contender(
        _output_of(partial(decode, stored.k, stored.keywords["page_table"], band.cache_lengths, causal=band.causal))
    )


def magi_slices(problem: Problem) -> dict[str, Tensor]:
    """The pattern as slices that do not overlap, over the batch's rows laid end to end."""
    pattern, shape = problem.pattern, problem.shape
    require_one_length(problem)
    if not isinstance(pattern, (Band, Blocks)):
        raise Unsupported("takes no dense mask")
    slices = torch.tensor(_band_slices(pattern) if isinstance(pattern, Band) else _block_slices(pattern, problem))
    row_offset = torch.tensor([shape.queries, shape.queries, shape.keys, shape.keys, 0])
    slices = torch.cat([slices + row * row_offset for row in range(shape.batch)]).to(problem.q.device, torch.int32)
    parts = {"q_ranges": slices[:, 0:2], "k_ranges": slices[:, 2:4], "attn_type_map": slices[:, 4]}
    return {name: part.contiguous() for name, part in parts.items()}


def _band_slices(band: Band) -> list[tuple[int, ...]]:
    kind = _CAUSAL if band.causal else _FULL
    if band.window:
        refuse_if(band.packing or band.queries != band.keys, "is timed on windows over one square sequence only")
        return [(0, band.window, 0, band.window, _CAUSAL), (band.window, band.queries, 1, band.keys, _BICAUSAL)]
    if band.packing:
        q, k = band.packing.q_offsets.tolist(), band.packing.k_offsets.tolist()
        return [(q[s], q[s + 1], k[s], k[s + 1], kind) for s in range(len(q) - 1)]
    return [(0, band.queries, 0, band.keys, kind)]


def _block_slices(blocks: Blocks, problem: Problem) -> list[tuple[int, ...]]:
    """One slice for each run of kept blocks in a row."""
    refuse_if(len(blocks.keep) > 1, "shares its slices among the heads")
    queries, keys = problem.shape.queries, problem.shape.keys
    edges = torch.nn.functional.pad(blocks.keep[0].int(), (1, 1)).diff()
    begins, ends = (((edges == step).nonzero() * BLOCK).tolist() for step in (1, -1))
    return [
        (query, min(query + BLOCK, queries), begin, min(end, keys), _FULL)
        for (query, begin), (_, end) in zip(begins, ends, strict=True)
    ]


def _flash_attention(module_name: str, problem: Problem, **options: Any) -> Contender:
    """The three generations order their arguments differently, and agree on these names."""
    require_half_on_gpu(problem)
    band, module = require_band(problem), importlib.import_module(module_name)
    options |= {"softmax_scale": problem.scale, "causal": band.causal}
    if band.window:
        options["window_size"] = (band.window - 1, 0)
    if problem.deterministic:
        options["deterministic"] = True
    if band.packing is None:
        return Contender(_output_of(partial(module.flash_attn_func, problem.q, problem.k, problem.v, **options)))
    call = partial(
        module.flash_attn_varlen_func,
        *(t.squeeze(0) for t in (problem.q, problem.k, problem.v)),
        cu_seqlens_q=band.packing.q_offsets,
        cu_seqlens_k=band.packing.k_offsets,
        max_seqlen_q=band.packing.longest_q,
        max_seqlen_k=band.packing.longest_k,
        **options,
    )
    return Contender(_output_of(call), lambda out: out.unsqueeze(0))


def _output_of(call: Callable[[], Tensor | tuple[Tensor, ...]]) -> Callable[[], Tensor]:
    """Some versions return `lse` too, unasked."""
    return lambda: result if isinstance(result := call(), Tensor) else result[0]
