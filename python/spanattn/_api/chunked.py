"""Attention to keys that come in chunks."""

from collections.abc import Sequence
from itertools import accumulate, compress, pairwise
from typing import Any, Literal, overload

import torch
from torch import Tensor

from spanattn._api.arguments import read_inputs, read_options, seeded
from spanattn._api.attention import attention
from spanattn._api.merge import narrowed, tensors_of
from spanattn._ops.modes import is_recorded, needs_operator, refuse_second_derivative
from spanattn._runtime import passes
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.parts import Partial, new_results, options_of, place_whole, sinks_gradient
from spanattn._runtime.results import Results
from spanattn._runtime.streams import visit_on_device
from spanattn._runtime.views import need_memory
from spanattn.masks import Mask
from spanattn.masks._geometry import Extent, Part
from spanattn.masks._placement import Placement
from spanattn.masks._terms import DENSE, decode, encode

Chunks = Sequence[Tensor]


@overload
def chunked_attention(
    q: Tensor, ks: Chunks, vs: Chunks, mask: Mask | None = None, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def chunked_attention(
    q: Tensor, ks: Chunks, vs: Chunks, mask: Mask | None = None, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def chunked_attention(
    q: Tensor, ks: Chunks, vs: Chunks, mask: Mask | None = None, *, return_lse: bool = False, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention(q, cat(ks, -3), cat(vs, -3), mask, **options)`, one chunk at a time.

    Chunks may have any lengths. With `q` on a GPU they may lie on the host, and pinned ones are then copied while the
    chunk before them is computed. The mask and `bias` span all keys.
    """
    q, ks, vs = _read_chunks(q, tensors_of("ks", ks), tensors_of("vs", vs), mask)
    if needs_operator(q, ks[0], vs[0]):
        k, v = (torch.cat([chunk.to(q.device) for chunk in chunks], -3) for chunks in (ks, vs))
        out, lse = attention(q, k, v, mask, return_lse=True, **options)
        return (out, lse) if return_lse else out

    settings = read_options(q, **options)
    whole = Extent.of(q, ks[0])._replace(keys=sum(k.shape[-3] for k in ks))
    inputs = (q, *ks, *vs, settings.sinks, settings.bias)
    for_gradients = is_recorded(*inputs, *(() if mask is None else mask._dense_masks()))
    placement = place_whole(mask, whole, q, ks[0], vs[0], settings, borrows=not for_gradients)
    settings = seeded(settings, q)
    cuts = pairwise(accumulate((k.shape[-3] for k in ks), initial=0))
    parts = [Part.all_of(whole)._replace(keys=range(*cut)) for cut in cuts]
    tensors = (*inputs, *encode(placement.terms)[1])
    out, lse = _Chunked.apply(placement, parts, settings, for_gradients, *tensors)  # type: ignore[no-untyped-call]
    return (out, lse) if return_lse else out


def _read_chunks(
    q: Tensor, ks: list[Tensor], vs: list[Tensor], mask: Mask | None
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The library checks the first chunk, so the others need only be like it."""
    if len(ks) != len(vs):
        raise ValueError(f"ks has {len(ks)} chunks and vs has {len(vs)}; they must be equally many")
    for n, chunk in enumerate(zip(ks, vs, strict=True)):
        q, ks[n], vs[n] = read_inputs(q, *chunk, mask)
        for name, tensor, first in ((f"ks[{n}]", ks[n], ks[0]), (f"vs[{n}]", vs[n], vs[0])):
            needed = [*first.shape[:-3], ks[n].shape[-3], *first.shape[-2:]]
            if list(tensor.shape) != needed:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; it must be {needed}: "
                    "chunks differ only in their tokens, and a chunk has as many values as keys"
                )
            if tensor.dtype != q.dtype:
                raise TypeError(f"{name} is {tensor.dtype} but q is {q.dtype}; they must have one dtype")
            if tensor.device != q.device and not (tensor.is_cpu and q.is_cuda):
                raise ValueError(
                    f"{name} is on {tensor.device} but q is on {q.device}; it must lie there or on the host"
                )
    return q, ks, vs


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
        out = q.new_empty((*q.shape[:-1], vs[0].shape[-1]), dtype=options.out_dtype)
        lse = q.new_empty(q.shape[:-1], dtype=lse_dtype(q.dtype))
        results = new_results(out, lse, q.dtype, for_gradients)
        partial = Partial(results, q.dtype)

        def attend(n: int, k: Tensor, v: Tensor) -> None:
            narrow, own = placement.narrowed(parts[n]), options_of(parts[n], options)
            passes.merge_forward(q, k, v, narrow, own, partial.results)

        visit_on_device(list(zip(ks, vs, strict=True)), q.device, attend)
        partial.finish(options.sinks)
        ctx.call = placement.if_kept(), encode(placement.terms)[0], parts, options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results, q, *tensors)
        return out, lse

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
        douts, results = (dout.to(q.dtype), dlse), narrowed(results, q.dtype)

        def new_sum(like: Tensor) -> Tensor:
            return torch.zeros(like.shape, dtype=lse_dtype(q.dtype), device=q.device)

        dq, dks, dvs = new_sum(q), [], []
        daddends = [new_sum(addend) if is_wanted else None for addend, is_wanted in zip(addends, wanted, strict=True)]

        def differentiate(n: int, k: Tensor, v: Tensor) -> None:
            saved, into = passes.Saved(q, k, v, results), (dq, new_sum(k), new_sum(v))
            narrow, own = placement.narrowed(parts[n]), options_of(parts[n], options)
            _, dk, dv, *others = passes.backward(douts, saved, narrow, own, wanted_by_call, into, True)
            dks.append(dk.to(q.dtype).to(ks[n].device, non_blocking=True))
            dvs.append(dv.to(q.dtype).to(vs[n].device, non_blocking=True))
            for total, gradient in zip((t for t in daddends if t is not None), others, strict=True):
                parts[n].of_cells(total).add_(gradient)

        visit_on_device(list(zip(ks, vs, strict=True)), q.device, differentiate)
        if any(chunk.device != q.device for chunk in (*ks, *vs)):
            torch.cuda.current_stream(q.device).synchronize()  # the host may read its gradients at once
        return None, None, None, None, dq, *dks, *dvs, dsinks, *daddends
