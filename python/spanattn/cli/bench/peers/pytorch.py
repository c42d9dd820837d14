"""The kernels behind PyTorch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from spanattn.cli.bench.patterns import Additive, Band, Pattern
from spanattn.cli.bench.peers.limits import (
    is_half_on_gpu,
    refuse_if,
    require_band,
    require_half_on_gpu,
    require_one_length,
)
from spanattn.cli.bench.problem import Contender, Problem


def cudnn(problem: Problem) -> Contender:
    _require_fused(problem)
    refuse_if(_needs_own_mask(problem.pattern), "takes no block map, packing, window or bottom-right causality")
    return _forced(problem, SDPBackend.CUDNN_ATTENTION, can_use_cudnn_attention)


def flash(problem: Problem) -> Contender:
    _require_fused(problem)
    band = require_band(problem)
    if not _needs_own_mask(band):
        return _forced(problem, SDPBackend.FLASH_ATTENTION, can_use_flash_attention)

    # The operator under SDPA also takes packing and windows, and aligns causality to the bottom right.
    shape, packing = problem.shape, band.packing
    refuse_if(shape.head_size != shape.value_size or shape.head_size % 8, "needs one head size, a multiple of 8")
    q, k, v = (t.squeeze(0) if packing else t for t in (problem.q, problem.k, problem.v))
    forward = partial(
        torch.ops.aten._flash_attention_forward.default,
        q,
        k,
        v,
        packing.q_offsets if packing else None,
        packing.k_offsets if packing else None,
        packing.longest_q if packing else shape.queries,
        packing.longest_k if packing else shape.keys,
        problem.dropout_p,
        band.causal,
        return_debug_mask=False,
        scale=problem.scale,
        window_size_left=band.window - 1 if band.window else None,
        window_size_right=0 if band.window else None,
    )
    return Contender(lambda: forward()[0], lambda out: out.unsqueeze(0) if packing else out)


def own_choice(problem: Problem) -> Contender:
    refuse_if(is_half_on_gpu(problem), "its kernels for these inputs are timed as cudnn and fa2")
    return _sdpa(problem)


def heads_first(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    return problem.q.transpose(1, 2), problem.k.transpose(1, 2), problem.v.transpose(1, 2)


def tokens_first(out: Tensor) -> Tensor:
    return out.transpose(1, 2)


def _require_fused(problem: Problem) -> None:
    require_half_on_gpu(problem)
    require_one_length(problem)
    refuse_if(problem.deterministic, "its backward pass is not deterministic")


def _needs_own_mask(pattern: Pattern) -> bool:
    """Whether neither `is_causal`, which is aligned to the top left, nor the pattern's own tensor describes it."""
    if isinstance(pattern, Band):
        return bool(pattern.packing or pattern.window or (pattern.causal and pattern.queries != pattern.keys))
    return not isinstance(pattern, Additive)


def _mask_arguments(problem: Problem) -> tuple[Tensor | None, bool]:
    """SDPA's `attn_mask` and `is_causal`."""
    pattern, shape = problem.pattern, problem.shape
    if isinstance(pattern, Additive):
        return pattern.values, False
    if isinstance(pattern, Band) and not _needs_own_mask(pattern):
        return None, pattern.causal
    batch, head, query, key = (
        torch.arange(size, device=problem.q.device) for size in (shape.batch, shape.heads, shape.queries, shape.keys)
    )
    visible = pattern.visible(batch[:, None, None, None], head[None, :, None, None], query[:, None], key)
    # SDPA would convert booleans to this form inside every timed call.
    return torch.zeros_like(visible, dtype=problem.q.dtype).masked_fill_(~visible, -torch.inf), False


def _sdpa(problem: Problem) -> Contender:
    attn_mask, is_causal = _mask_arguments(problem)
    call = partial(
        scaled_dot_product_attention,
        *heads_first(problem),
        attn_mask=attn_mask,
        dropout_p=problem.dropout_p,
        is_causal=is_causal,
        scale=problem.scale,
        enable_gqa=problem.shape.heads != problem.shape.kv_heads,
    )
    return Contender(call, tokens_first)


def _forced(problem: Problem, backend: SDPBackend, can_use: Callable[[SDPAParams], bool]) -> Contender:
    attn_mask, is_causal = _mask_arguments(problem)
    grouped = problem.shape.heads != problem.shape.kv_heads
    with sdpa_kernel(backend):
        usable = can_use(SDPAParams(*heads_first(problem), attn_mask, problem.dropout_p, is_causal, grouped))
    refuse_if(not usable, "PyTorch does not offer this kernel for these inputs")
    return replace(_sdpa(problem), context=partial(sdpa_kernel, backend))
