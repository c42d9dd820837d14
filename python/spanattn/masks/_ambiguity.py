"""Masks that can be read in two ways. Each is refused with the spelling of both."""

from collections.abc import Sequence

import torch

from spanattn.masks._geometry import Extent
from spanattn.masks._terms import (
    BAND,
    BOTH_AXES,
    BOTTOM_RIGHT,
    LENIENT,
    MADE_FOR,
    ONE_HEAD,
    ONE_ROW,
    PACKED,
    PADDED,
    UNBOUNDED,
    Term,
)

_COMPILES_MESSAGES = torch.__version__ >= "2.11"


def check_window(left: int | None, right: int | None) -> None:
    if left is None:
        return
    if torch.compiler.is_compiling() and _COMPILES_MESSAGES:  # the bounds may be known only once the graph runs
        torch._check(left != -1, lambda: "left is -1; write None for no bound, or use shift=1 for later keys")
        torch._check(right is None or left + right >= 0, lambda: "the window can show no key; no bound is None")
    elif torch.compiler.is_compiling():
        torch._check(left != -1)
        torch._check(right is None or left + right >= 0)
    elif left == -1:
        other = "" if right is not None and right < 1 else f", or window(0, {_less_one(right)}, shift=1) for later keys"
        raise ValueError(
            "left is -1, which is unbounded in FlashAttention but an offset here; "
            f"write window(None, {None if right == -1 else right}) for no bound{other}"
        )
    elif right is not None and left + right < 0:
        raise ValueError(
            f"window({left}, {right}) can show no key; its bounds count keys before and after the query, as in "
            f"window({abs(left)}, {abs(right)}), and a side without a bound is None"
        )


def _less_one(bound: int | None) -> int | None:
    return None if bound is None else bound - 1


def check_lengths(terms: Sequence[Term], extent: Extent) -> str | None:
    """Returns the name of lengths that shorten only one of two equal axes, which `check_alignment` must then see."""
    has_q = has_k = is_strict = False
    _, queries, keys, _ = extent
    for kind, numbers, lengths in terms:
        if kind == MADE_FOR:
            check_function(numbers, extent)
        elif kind == PADDED:
            if numbers[0] == BOTH_AXES and queries != keys:
                raise ValueError(
                    f"padded(lens) pads both axes, but there are {queries} queries and {keys} keys; write "
                    "padded(k_lens=lens) for the keys, padded(q_lens=lens) for the queries, or give both"
                )
            has_q, has_k = has_q or lengths[0] is not None, has_k or lengths[1] is not None
            is_strict = is_strict or numbers[0] != LENIENT
    if is_strict and has_q != has_k and queries == keys > 1:
        return "q_lens" if has_q else "k_lens"
    return None


def check_function(made_for: tuple[int, int, int], extent: Extent) -> None:
    """A function's mask says nothing of the cells on which it was not evaluated."""
    queries, keys, alone = made_for
    if (queries, keys) != (extent.queries, extent.keys):
        raise ValueError(
            f"the mask was made from a function for {queries} queries and {keys} keys, but there are {extent.queries} "
            f"and {extent.keys}"
        )
    for flag, index, name, size in ((ONE_ROW, "b", "batch", extent.batch), (ONE_HEAD, "h", "heads", extent.heads)):
        if alone & flag and size > 1:
            raise ValueError(
                f"the mask's function reads its argument {index}, but was evaluated only where that is 0; "
                f"make the mask with {name}={size}"
            )


def check_packing_of_function(terms: Sequence[Term]) -> None:
    """Its bands would measure from each sequence's corner, and not along the token axes."""
    layouts = [term for term in terms if term.kind in (PACKED, PADDED)]
    if any(term.kind == PACKED for term in layouts) and any(t.tensors[0] is not t.tensors[1] for t in layouts):
        raise ValueError(
            "a mask made from a function can be packed only with one tensor of offsets for both axes, as in "
            "packed(offsets); otherwise tell the sequences apart in the function"
        )


def check_alignment(terms: Sequence[Term], lone_lengths: str, has_alibi: bool = False) -> None:
    """Bands and ALiBi line up the ends of the axes, and so would be shifted by the padding of one alone."""
    bands = [term.numbers for term in terms if term.kind == BAND and term.numbers[2] == BOTTOM_RIGHT]
    if not has_alibi and all(lower <= -UNBOUNDED and upper >= UNBOUNDED for lower, upper, _ in bands):
        return
    other = "k_lens" if lone_lengths == "q_lens" else "q_lens"
    raise ValueError(
        f"padded has only {lone_lengths}, the token axes are equally long, and "
        f"{'ALiBi' if has_alibi else 'a causal or window mask'} lines up their ends; write padded(lens) for "
        f"self-attention, or give {other} too, at the full length, if all of that axis is in use"
        + ("" if has_alibi else ', or line up their starts with align="top_left"')
    )
