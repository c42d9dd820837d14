"""Masks: which keys each query sees. `i` is a query's position, `j` a key's, `Sq` and `Sk` a sequence's lengths."""

import copy
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from spanattn.masks import _neighborhood, _pytree, _radial, _tiles, _top_blocks  # noqa: F401 (importing _pytree registers the mask)
from spanattn.masks._ambiguity import check_window
from spanattn.masks._function import Function, of_block_mask, of_function
from spanattn.masks._geometry import Extent
from spanattn.masks._mask import Mask
from spanattn.masks._terms import (
    BAND,
    BLOCKS,
    BOTH_AXES,
    BOTTOM_RIGHT,
    DENSE,
    DOCUMENTS,
    INDICES,
    PACKED,
    PADDED,
    SPANS,
    STRICT,
    TOP_LEFT,
    UNBOUNDED,
    Term,
)

if TYPE_CHECKING:  # importing it loads the compiler, which takes seconds
    from torch.nn.attention.flex_attention import BlockMask

__all__ = [
    "Mask",
    "Tiles",
    "blocks",
    "causal",
    "dense",
    "documents",
    "from_block_mask",
    "from_function",
    "indices",
    "neighborhood",
    "packed",
    "padded",
    "radial",
    "spans",
    "tiles",
    "top_blocks",
    "window",
]

Values = Tensor | Sequence[Any]
Align = Literal["bottom_right", "top_left"]

_CAUSAL = tuple(Mask((Term(BAND, (-UNBOUNDED, 0, align)),)) for align in (BOTTOM_RIGHT, TOP_LEFT))


def packed(cu_seqlens_q: Values, cu_seqlens_k: Values | None = None) -> Mask:
    """Sequences laid end to end in a batch of one: sequence `s` holds tokens `cu_seqlens[s]` to `cu_seqlens[s + 1]`.

    The offsets start at 0.
    """
    return _packed(cu_seqlens_q, cu_seqlens_k, STRICT)


def padded(
    lens: Values | None = None, /, k_lens: Values | EllipsisType | None = ..., *, q_lens: Values | None = None
) -> Mask:
    """Batch row `b` uses its first `q_lens[b]` queries and `k_lens[b]` keys. `None` means all of them.

    `padded(lens)` gives both axes the same lengths, and `padded(q_lens, k_lens)` gives each its own.
    """
    if lens is not None and q_lens is not None:
        raise TypeError("q_lens is given twice; write padded(lens), padded(q_lens, k_lens), or name both")
    if k_lens is not ...:
        return _padded(q_lens if lens is None else lens, k_lens, STRICT)
    if lens is None:
        return _padded(q_lens, None, STRICT)
    lengths = _integers("lens", lens)
    return _mask(Term(PADDED, (BOTH_AXES, 0, 0), (lengths, lengths)), lens)


def documents(ids: Values) -> Mask:
    """Neighbouring tokens with equal integers in `ids`, `[(B), S]`, are one document, and see only each other."""
    tensor = _integers("ids", ids)
    if tensor.dim() not in (1, 2):
        raise ValueError(f"ids has shape {list(tensor.shape)}; it must be [(batch), tokens]")
    return _mask(Term(DOCUMENTS, tensors=(tensor, None)), ids)


def causal(align: Align = "bottom_right") -> Mask:
    """`j <= i + Sk - Sq` inside each sequence; `j <= i` with `align="top_left"`."""
    return _CAUSAL[_alignment(align)]


def window(left: int | None, right: int | None, *, align: Align = "bottom_right", shift: int = 0) -> Mask:
    """`-left <= j - (i + Sk - Sq + shift) <= right` inside each sequence; without `Sk - Sq` for `align="top_left"`.

    `None` is unbounded. A negative bound lies on the other side of the query.
    """
    left, right = None if left is None else _integer("left", left), None if right is None else _integer("right", right)
    check_window(left, right)
    shift = _integer("shift", shift)
    lower = -UNBOUNDED if left is None else _bounded(shift - left)
    upper = UNBOUNDED if right is None else _bounded(shift + right)
    return Mask((Term(BAND, (lower, upper, _alignment(align))),))


def spans(q_ranges: Values, k_ranges: Values, kinds: Values | None = None) -> Mask:
    """The union of half-open rectangles of the token axes, `[N, 2]` each; they may overlap and come in any order.

    Kind 0 keeps the whole rectangle, 1 what lies on or below the diagonal through its bottom right corner, 2 what lies
    on or above the diagonal through its top left corner, and 3 what both keep.
    """
    ranges = [_integers("q_ranges", q_ranges), _integers("k_ranges", k_ranges)]
    q, k = (tensor.reshape(0, 2) if tensor.shape == (0,) else tensor for tensor in ranges)
    tensors = (q, k, None if kinds is None else _integers("kinds", kinds))
    return _mask(Term(SPANS, tensors=tensors), q_ranges, k_ranges, kinds)


def blocks(keep: Values, block_size: int | tuple[int, int] = 128) -> Mask:
    """The blocks that are true in the boolean or integer `keep`, `[(B), (H), ceil(Sq / bq), ceil(Sk / bk)]`.

    `block_size` is one number or `(bq, bk)`.
    """
    numbers = (*_block_size(block_size), 0)
    return _mask(Term(BLOCKS, numbers, (_integers("keep", keep, allow_bool=True),)), keep)


def dense(mask: Values) -> Mask:
    """A boolean (True attends) or additive mask that broadcasts to `[B, H, Sq, Sk]`.

    In an additive one, `-inf` and the dtype's lowest value hide a cell.
    """
    tensor = _tensor("mask", mask)
    if tensor.dtype != torch.bool and not tensor.is_floating_point():
        raise TypeError(f"mask is {tensor.dtype}; it must be bool (True attends: use mask.bool()) or floating (added)")
    return _mask(Term(DENSE, tensors=(tensor,)), mask)


def indices(chosen: Values) -> Mask:
    """Each query sees the keys that it lists in `chosen`, `[(B), Sq, Hk or 1, n]`, by their places on the token axis.

    Negative entries are unused, and a repeated key counts each time.
    """
    return _indices(chosen, 0)


def from_function(
    mask_mod: Function,
    q_len: int,
    k_len: int,
    batch: int | None = None,
    heads: int | None = None,
    *,
    device: torch.device | str | None = None,
) -> Mask:
    """The cells for which FlexAttention's `mask_mod(b, h, i, j)` is true now.

    Give `batch` or `heads` if it reads `b` or `h`. It is evaluated on `device`, and waits for it. By default that is
    the GPU of a tensor that it reads, or else the current one if the process uses any.
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod is a {type(mask_mod).__name__}; it must be a function of (b, h, i, j)")
    sizes = {
        "batch": 1 if batch is None else batch,
        "q_len": q_len,
        "k_len": k_len,
        "heads": 1 if heads is None else heads,
    }
    extent = Extent(*[_count(name, size) for name, size in sizes.items()])
    return of_function(mask_mod, extent, None if device is None else torch.device(device))


def from_block_mask(block_mask: "BlockMask") -> Mask:
    """The cells that compiled FlexAttention would now attend to under this mask. It waits for the mask's device."""
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; it must be FlexAttention's BlockMask")
    return of_block_mask(block_mask)


def neighborhood(
    tokens: int, num_frames: int, *, coefficient: Sequence[float] | None = None, min_width: float = 1.0
) -> Mask:
    """LightX2V's video mask over `tokens` queries and keys: the original rule, or today's with `coefficient`."""
    tokens, num_frames = _integer("tokens", tokens), _integer("num_frames", num_frames)
    widths = None if coefficient is None else [float(value) for value in coefficient]
    return _mask(_neighborhood.term(tokens, num_frames, widths, float(min_width)))


def radial(tokens: int, num_frames: int) -> Mask:
    """Radial attention's video mask over `tokens` queries and keys: a token sees less of more distant frames."""
    return _mask(_radial.term(_integer("tokens", tokens), _integer("num_frames", num_frames)))


class Tiles(NamedTuple):
    mask: Mask  # for the tokens `q[order]`
    order: Tensor


def tiles(grid: Sequence[int], window: Sequence[int], tile: Sequence[int]) -> Tiles:
    """A video cut into tiles, each of which sees the window of tiles around it. All sizes are (frames, height, width).

    The mask is for tokens that are ordered tile by tile, as `q[order]` is.
    """
    sizes = _extents("grid", grid), _extents("window", window), _extents("tile", tile)
    term, order = _tiles.term_and_order(*sizes)
    return Tiles(_mask(term), order)


def top_blocks(
    q: Tensor, k: Tensor, keep: float = 0.2, block_size: int | tuple[int, int] = 128, always: Mask | None = None
) -> Mask:
    """For each block of queries of each head, the share `keep` of the key blocks whose means score highest.

    The blocks are chosen now. What `always` shows is added to them.
    """
    if always is not None and not isinstance(always, Mask):
        raise TypeError(f"always is a {type(always).__name__}; it must be one of spanattn.masks")
    sizes = _block_size(block_size)
    chosen = blocks(_top_blocks.choose(q, k, keep, sizes), sizes)
    return chosen if always is None else chosen | always


def _block_size(block_size: int | tuple[int, int]) -> tuple[int, int]:
    sizes = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) != 2:
        raise ValueError(f"block_size is {block_size}; it must be one number or a pair (queries, keys)")
    return _integer("block_size", sizes[0]), _integer("block_size", sizes[1])


def _extents(name: str, sizes: Sequence[int]) -> list[int]:
    numbers = [_integer(name, size) for size in sizes] if hasattr(sizes, "__len__") else []
    if len(numbers) != 3 or min(numbers) < 1:
        raise ValueError(f"{name} is {sizes!r}; it must be three positive numbers of tokens: (frames, height, width)")
    return numbers


def _packed(cu_seqlens_q: Values, cu_seqlens_k: Values | None, reading: int) -> Mask:
    q_offsets = _integers("cu_seqlens_q", cu_seqlens_q)
    k_offsets = q_offsets if cu_seqlens_k is None else _integers("cu_seqlens_k", cu_seqlens_k)
    return _mask(Term(PACKED, (reading, 0, 0), (q_offsets, k_offsets)), cu_seqlens_q, cu_seqlens_k)


def _padded(q_lens: Values | None, k_lens: Values | None, reading: int) -> Mask:
    q_lengths = None if q_lens is None else _integers("q_lens", q_lens)
    k_lengths = None if k_lens is None else _integers("k_lens", k_lens)
    return _mask(Term(PADDED, (reading, 0, 0), (q_lengths, k_lengths)), q_lens, k_lens)


def _indices(chosen: Values, reading: int) -> Mask:
    lists = _integers("indices", chosen)
    if lists.dim() not in (3, 4):
        raise ValueError(f"indices has shape {list(lists.shape)}; it must be [(batch), queries, key heads or 1, n]")
    return _mask(Term(INDICES, (reading, 0, 0), (lists,)), chosen)


def _mask(term: Term, *arguments: object) -> Mask:
    borrowed: tuple[Tensor, ...] = ()
    for argument in arguments:
        if argument is not None and isinstance(argument, Tensor):  # the first test is far quicker
            borrowed += (argument,)
    return Mask((term,), borrowed)


def _tensor(name: str, values: Values) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        # torch refuses a reversed view of a NumPy array, but not a copy of it.
        return torch.tensor(values if isinstance(values, (list, tuple)) else copy.copy(values), device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or a rectangular list of numbers: {error}") from None


def _integers(name: str, values: Values, allow_bool: bool = False) -> Tensor:
    tensor = values if type(values) is Tensor else _tensor(name, values)
    dtype = tensor.dtype
    if dtype.is_floating_point or dtype.is_complex or (dtype == torch.bool and not allow_bool):
        if tensor.numel() == 0:  # an empty list has no type of its own
            return tensor.long()
        raise TypeError(f"{name} is {tensor.dtype}; it must hold {'booleans or ' if allow_bool else ''}integers")
    return tensor


def _integer(name: str, value: int) -> int:
    if not isinstance(value, (int, torch.SymInt)) and torch.compiler.is_compiling() and hasattr(value, "item"):
        # The compiler traces a NumPy integer as an array, of which it can take the item but not the index.
        value = torch.as_tensor(value).item()
    if isinstance(value, (int, torch.SymInt)):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None


def _count(name: str, value: int) -> int:
    if not 0 <= (count := _integer(name, value)) < 1 << 31:
        raise ValueError(f"{name} is {count}; it must be at least 0 and below 2^31")
    return count


def _alignment(align: Align) -> int:
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")
    return TOP_LEFT if align == "top_left" else BOTTOM_RIGHT


def _bounded(diagonal: int) -> int:
    return max(-UNBOUNDED, min(diagonal, UNBOUNDED))
