"""Attention to a paged cache: its arguments, its checks and its operator."""

from collections.abc import Sequence
from ctypes import addressof
from typing import Any

import torch
from torch import Tensor

from spanattn._api.arguments import read_integers, read_table
from spanattn._ops.attention import MASK_AND_OPTIONS, attention_fake
from spanattn._ops.negation import implement
from spanattn._runtime import passes
from spanattn._runtime.keys import Pages
from spanattn._runtime.library import check, library
from spanattn._runtime.options import DEFAULT_OPTIONS, Options
from spanattn._runtime.streams import to_device
from spanattn.masks import Mask, Values
from spanattn.masks._geometry import Geometry
from spanattn.masks._native_mask import native_mask
from spanattn.masks._placement import Placement, as_index
from spanattn.masks._terms import LAYOUTS, Term, decode


def read_pages(k: Tensor, page_table: Values | None, first_slots: Values | None) -> Pages:
    """Checks only what the mask's extent follows from, which is needed before the library sees the call."""
    if page_table is None and first_slots is None:
        raise ValueError("page_table and first_slots are both None; a paged call needs either")
    if k.dim() != 4:
        raise ValueError(
            f"k has shape {list(k.shape)}; "
            "with page_table or first_slots it must be [pages, page size, heads, head size]"
        )
    return Pages(
        read_table("page_table", page_table),
        None if first_slots is None else read_integers("first_slots", first_slots, 1, "[sequences]"),
    )


def refuse_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, options: Options) -> None:
    named = [("q", q), ("k", k), ("v", v), ("bias", options.bias), ("sinks", options.sinks)]
    for name, tensor in named + [("the mask", dense) for dense in (() if mask is None else mask._dense_masks())]:
        if tensor is not None and tensor.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, but a call with page_table or first_slots is forward only; "
                "make it under torch.no_grad()"
            )


def place(q: Tensor, k: Tensor, mask: Mask | None, pages: Pages) -> tuple[Placement | None, Pages]:
    """The mask and the pages on q's device, with every value checked that the host can know."""
    if mask is None:
        return None, _checked(q, k, (), None, pages)
    placement = mask._placement_at(pages.extent(q, k, mask._terms), q.device, borrows=True)
    return placement, _checked(q, k, mask._terms, placement, pages)


def _checked(q: Tensor, k: Tensor, terms: Sequence[Term], placement: Placement | None, pages: Pages) -> Pages:
    device = q.device
    layouts = [term for term in terms if term.kind in LAYOUTS]
    bounds = [tensor for term in layouts for tensor in term.tensors if tensor is not None]
    if not q.is_cpu and all(tensor is None or tensor.device == device for tensor in (*pages, *bounds)):
        return pages

    def known(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else as_index(tensor)

    known_pages = Pages(*map(known, pages))
    call = passes.describe(q, k, k, placement, DEFAULT_OPTIONS, known_pages)
    # Layouts can be intersected only on one device.
    if placement is not None and not q.is_cpu and (len(layouts) == 1 or all(tensor.is_cpu for tensor in bounds)):
        geometry = Geometry.of([term._replace(tensors=tuple(map(known, term.tensors))) for term in layouts])
        lengths = native_mask(geometry._replace(program=placement.geometry.program))
        call.mask = addressof(lengths)
    check(library.spanattn_check_pages(call))
    return Pages(*(None if tensor is None else to_device(tensor, device) for tensor in pages))


def _paged_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor | None, first_slots: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    code, tensors, *options = rest
    pages = read_pages(k, table, first_slots)
    placement, pages = place(q, k, Mask(decode(code, tensors), tuple(tensors)) if code else None, pages)
    return passes.forward(q, k, v, placement, Options(*options), need_lse=True, pages=pages)[:2]


def _paged_attention_fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return attention_fake(q, k, v, *rest[2:])[:2]


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define(
    "paged_attention(Tensor q, Tensor k, Tensor v, Tensor? page_table, Tensor? first_slots, "
    f"{MASK_AND_OPTIONS}) -> (Tensor, Tensor)"
)
implement(_registry, "paged_attention", _paged_attention)
torch.library.register_fake("spanattn::paged_attention", _paged_attention_fake, lib=_registry)
