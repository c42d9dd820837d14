"""Attention to chunks of keys as one autograd function, which runs a part of the problem for each."""

from collections.abc import Sequence
from itertools import accumulate, compress, pairwise
from typing import Any

import torch
from torch import Tensor

from spanattn._ops.attention import attend, seeded
from spanattn._runtime import passes
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import CONTIGUOUS
from spanattn._runtime.merge import narrowed
from spanattn._runtime.modes import is_recorded, needs_operator, refuse_second_derivative
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.parts import Partial, call_on, new_results, place_whole, sinks_gradient, unread
from spanattn._runtime.results import Results
from spanattn._runtime.streams import visit_on_device
from spanattn._runtime.views import need_memory
from spanattn.masks import Mask
from spanattn.masks._geometry import Extent, Part
from spanattn.masks._placement import Placement
from spanattn.masks._terms import DENSE, decode, encode


def attend_chunks(
    q: Tensor, ks: Sequence[Tensor], vs: Sequence[Tensor], mask: Mask | None, options: Options
) -> tuple[Tensor, Tensor]:
    if needs_operator(q, ks[0], vs[0]):
        k, v = (torch.cat([chunk.to(q.device) for chunk in chunks], -3) for chunks in (ks, vs))
        return attend(Call(q, k, v, mask, options, CONTIGUOUS), need_lse=True)

    whole = Extent.of(q, ks[0])._replace(keys=sum(k.shape[-3] for k in ks))
    inputs = (q, *ks, *vs, options.sinks, options.bias)
    for_gradients = is_recorded(*inputs, *(() if mask is None else mask._dense_masks()))
    if for_gradients:
        options.need_gradients(ks[0])
    placement = place_whole(mask, whole, q, ks[0], vs[0], options, borrows=not for_gradients)
    options = seeded(options, q)
    cuts = pairwise(accumulate((k.shape[-3] for k in ks), initial=0))
    parts = [Part.all_of(whole)._replace(keys=range(*cut)) for cut in cuts]
    tensors = (*inputs, *encode(placement.terms)[1])
    out, lse = _Chunked.apply(placement, parts, options, for_gradients, *tensors)  # type: ignore[no-untyped-call]
    return out, lse


def _merged(
    q: Tensor,
    ks: Sequence[Tensor],
    vs: Sequence[Tensor],
    parts: list[Part],
    placement: Placement,
    options: Options,
    for_gradients: bool,
) -> Results:
    out = q.new_empty((*q.shape[:-1], vs[0].shape[-1]), dtype=options.out_dtype)
    lse = q.new_empty(q.shape[:-1], dtype=lse_dtype(q.dtype))
    results = new_results(out, lse, q.dtype, for_gradients)
    partial = Partial(results, q.dtype)

    def merge_chunk(n: int, k: Tensor, v: Tensor) -> None:
        call = call_on(parts[n], q, k, v, placement, options)
        passes.forward(call, partial.results, merges=n > 0, for_gradients=for_gradients)

    visit_on_device(list(zip(ks, vs, strict=True)), q.device, merge_chunk)
    partial.finish(options.sinks)
    return results


class _Chunked(torch.autograd.Function):
    """The tensors after q are the ks, the vs, the sinks, the bias and those of the mask."""

    @staticmethod
    def forward(
        ctx: Any,
        placement: Placement,
        parts: list[Part],
        options: Options,
        for_gradients: bool,
        q: Tensor,
        *tensors: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ks, vs = tensors[: len(parts)], tensors[len(parts) : 2 * len(parts)]
        results = _merged(q, ks, vs, parts, placement, options, for_gradients)
        ctx.call = placement.if_kept(), encode(placement.terms)[0], parts, options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, q, *tensors)
        assert results.lse is not None
        return results.out, results.lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("spanattn.chunked_attention")
        kept_placement, code, parts, options = ctx.call
        kept, count = ctx.saved_tensors, len(Results._fields)
        results, (q, *tensors) = Results(*kept[:count]), kept[count:]
        ks, vs, (sinks, *addends) = (
            tensors[: len(parts)],
            tensors[len(parts) : 2 * len(parts)],
            tensors[2 * len(parts) :],
        )
        wants_sinks, *wanted = ctx.needs_input_grad[5 + 2 * len(parts) :]
        terms = decode(code, addends[1:])
        placement = kept_placement or Placement(terms, parts[0].whole, q.device)
        is_dense = [term.kind == DENSE for term in terms for tensor in term.tensors if tensor is not None]
        wanted_by_call = [wanted[0], False, *compress(wanted[1:], is_dense)]
        dout = torch.zeros_like(results.out) if dout is None else dout
        for name, gradient in (("dout", dout), ("dlse", dlse)):
            if gradient is not None:
                need_memory(name, gradient)
        dsinks = sinks_gradient(sinks, results, dout, dlse) if wants_sinks else None
        narrow_dout, results = dout.to(q.dtype), narrowed(results, q.dtype)
        if any(wanted):
            longest = max(parts, key=lambda part: len(part.keys))
            call = call_on(longest, *unread(longest, q, ks[0], vs[0]), placement, options)
            if passes.falls_back_for_gradients(call, results, narrow_dout, wanted_by_call):
                # Another back end rounds huge scores otherwise, so the saved `lse` would not fit its weights.
                options = options._replace(backend="portable")
                results = narrowed(_merged(q, ks, vs, parts, placement, options, for_gradients=True), q.dtype)

        def new_sum(like: Tensor) -> Tensor:
            return torch.zeros(like.shape, dtype=lse_dtype(q.dtype), device=q.device)

        dq, dks, dvs = new_sum(q), [], []
        daddends = [new_sum(addend) if is_wanted else None for addend, is_wanted in zip(addends, wanted, strict=True)]

        def differentiate(n: int, k: Tensor, v: Tensor) -> None:
            call, into = call_on(parts[n], q, k, v, placement, options), (dq, new_sum(k), new_sum(v))
            _, dk, dv, *others = passes.backward(
                call, results, narrow_dout, dlse, wanted=wanted_by_call, into=into, accumulate=True
            )
            dks.append(dk.to(q.dtype).to(ks[n].device, non_blocking=True))
            dvs.append(dv.to(q.dtype).to(vs[n].device, non_blocking=True))
            for total, gradient in zip((t for t in daddends if t is not None), others, strict=True):
                parts[n].of_cells(total).add_(gradient)

        visit_on_device(list(zip(ks, vs, strict=True)), q.device, differentiate)
        if any(chunk.device != q.device for chunk in (*ks, *vs)):
            torch.cuda.current_stream(q.device).synchronize()  # the host may read its gradients at once
        return None, None, None, None, dq, *dks, *dvs, dsinks, *daddends
