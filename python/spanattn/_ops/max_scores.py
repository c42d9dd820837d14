"""Attention that also gives each row's highest score. It has no gradients."""

import torch
from torch import Tensor

from spanattn._ops.negation import implement
from spanattn._runtime import passes
from spanattn._runtime.modes import needs_operator
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.placing import place_terms
from spanattn._runtime.results import Results
from spanattn.masks import Mask
from spanattn.masks._terms import decode

Scored = tuple[Tensor, Tensor, Tensor]


def attend_with_max_scores(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None) -> Scored:
    """`out`, `lse` and the highest scores."""
    run = torch.ops.spanattn.attention_with_max_scores if needs_operator(q, k, v) else _attend
    results: Scored = run(q.detach(), k.detach(), v.detach(), *mask._encoded(), scale)
    return results


def _new_results(q: Tensor, _k: Tensor, v: Tensor, *_: object) -> Scored:
    lse = q.new_empty(q.shape[:-1], dtype=lse_dtype(q.dtype))
    return q.new_empty((*lse.shape, v.shape[-1])), lse, torch.full_like(lse, -torch.inf)


def _attend(q: Tensor, k: Tensor, v: Tensor, code: list[int], tensors: list[Tensor], scale: float | None) -> Scored:
    out, lse, highest = _new_results(q, k, v)
    call = place_terms(q, k, v, decode(code, tensors), Options(scale=scale))
    passes.forward(call, Results(out, lse, max_scores=highest))
    return out, lse, highest


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define(
    "attention_with_max_scores(Tensor q, Tensor k, Tensor v, SymInt[] mask_code, Tensor[] mask_tensors, float? scale)"
    " -> (Tensor, Tensor, Tensor)"
)
implement(_registry, "attention_with_max_scores", _attend)
torch.library.register_fake("spanattn::attention_with_max_scores", _new_results, lib=_registry)
