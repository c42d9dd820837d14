"""What a layer's queries see, and the masks that say so with and without packed documents."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn import masks
from spanattn._runtime.streams import is_capturing
from spanattn.compat._masks import both, flash_band
from spanattn.compat.transformers._documents import chunk_starts, offsets_of, require_cover, restarts
from spanattn.masks import Mask, _lenient


class Sight(NamedTuple):
    """The cells that eager attention would show.

    Code that may be compiled does not `_replace` its fields: the compiler cannot carry the result over a graph break.
    """

    band: Mask | None = None
    valid: Tensor | None = None  # [B, Sk], false at padding
    starts: Tensor | None = None  # [B, Sq], true where transformers found that a document begins
    dense: Tensor | None = None  # says everything, where the three above cannot
    chunk: int = 0  # if `dense` is the band and the padding, cut into chunks of this many tokens
    is_first: bool | Tensor = False  # the first query is also the first key: no cached token precedes it
    is_last: bool = False  # the last query is also the last key: no unused slot follows it
    has_pads: bool = False  # `valid`, if there is one, is known not to be all true


class Call(NamedTuple):
    """A layer's sizes, and what it was told about documents."""

    batch: int
    queries: int
    keys: int
    has_bias: bool
    position_ids: Tensor | None
    q_offsets: Tensor | None
    k_offsets: Tensor | None
    layer: str | None  # its class, if it belongs to a model; other callers' offsets have FlashAttention's meaning


class Layout(NamedTuple):
    mask: Mask | None
    is_flat: bool = False  # the mask is over the batch's rows laid end to end


class UnclearOffsets(Exception):
    """Its message says where the offsets were met."""


def from_flags(
    is_causal: bool, sliding_window: int | tuple[int, int] | None, padding: Tensor | None, queries: int, keys: int
) -> Sight:
    """What transformers' FlashAttention path makes of the same arguments."""
    if isinstance(sliding_window, int):
        sliding_window = (sliding_window - 1, sliding_window - 1)
    valid = None if padding is None else padding[:, padding.shape[1] - keys :].bool()
    return Sight(flash_band(is_causal, sliding_window or (-1, -1)), valid, is_first=queries == keys, is_last=True)


def can_read(device: torch.device) -> bool:
    """Whether the host may act on values there, which a graph being recorded would keep for every later run."""
    return not (torch.compiler.is_compiling() or torch._C._is_tracing() or is_capturing(device))


def layout_of(sight: Sight, call: Call, looks_for_padding: bool = False) -> Layout:
    """Waits for the device once if there are positions to look at, or with `looks_for_padding`."""
    starts = sight.starts if call.q_offsets is None else None
    if starts is None and call.q_offsets is None:
        starts = _restarts(sight, call)
    questions = {}
    if starts is not None and can_read(starts.device):
        questions["restarts"] = starts[:, 1:].sum()
    may_drop_padding = looks_for_padding and not sight.has_pads and (sight.dense is None or call.q_offsets is not None)
    if may_drop_padding and sight.valid is not None and can_read(sight.valid.device):
        questions["pads"] = (~sight.valid).sum()
    counts = dict(zip(questions, torch.stack(list(questions.values())).tolist(), strict=True)) if questions else {}

    if counts.get("pads") == 0:  # never in compiled code
        sight = sight._replace(valid=None)
    if call.q_offsets is not None:
        return _at_offsets(sight, call, call.q_offsets)
    if starts is None or counts.get("restarts") == 0:
        return Layout(_whole_rows(sight, call))
    return _at_starts(sight, call, starts, counts.get("restarts"))


def _restarts(sight: Sight, call: Call) -> Tensor | None:
    positions, shape = call.position_ids, (call.batch, call.queries)
    if positions is None or call.queries < 2 or call.keys < call.queries or sight.is_first is False:
        return None
    if positions.dim() != 2 or positions.shape[0] not in (1, call.batch) or positions.shape[1] != call.queries:
        return None
    if sight.valid is None:
        starts = restarts(positions, None).expand(shape)
    else:
        starts = restarts(positions.to(sight.valid.device).expand(shape), sight.valid[:, : call.queries])
    return starts & sight.is_first if isinstance(sight.is_first, Tensor) else starts


def _whole_rows(sight: Sight, call: Call) -> Mask | None:
    if sight.dense is not None:
        return masks.dense(sight.dense)
    return both(sight.band, _valid_keys(sight.valid, call.queries))


def _at_starts(sight: Sight, call: Call, starts: Tensor, restarts: int | None) -> Layout:
    if sight.chunk:  # each document has chunks of its own
        valid = None if sight.valid is None else sight.valid[:, : call.queries]
        sight, starts, restarts = Sight(sight.band, sight.valid), chunk_starts(starts, valid, sight.chunk), None
    if call.queries != call.keys or not _can_flatten(sight, call):
        return _cell_by_cell(sight, call, starts.cumsum(1))
    return _flattened(sight, call, _lenient.packed(offsets_of(starts, restarts)))


def _at_offsets(sight: Sight, call: Call, offsets: Tensor) -> Layout:
    if sight.valid is not None and call.batch > 1:
        raise UnclearOffsets(
            f"with an attention_mask for a batch of {call.batch}, whose padding they may or may not count"
        )
    is_geometry = _can_flatten(sight, call) and sight.is_last
    if not is_geometry and sight.is_first is not True:
        raise UnclearOffsets(f"where {call.queries} queries meet {call.keys} keys that are not just their own")
    if call.layer is not None:
        valid = None if sight.valid is None or sight.is_first is not True else sight.valid[:, : call.queries]
        require_cover(call.layer, offsets, call.batch * call.queries, valid)
    if is_geometry:
        return _flattened(sight, call, _lenient.packed(offsets, call.k_offsets))
    token = torch.arange(call.batch * call.queries, device=offsets.device)
    documents = torch.searchsorted(offsets, token, right=True).view(call.batch, call.queries)
    return _at_starts(sight, call, pad(documents.diff() != 0, (1, 0), value=True), None)


def _can_flatten(sight: Sight, call: Call) -> bool:
    return sight.dense is None and (call.batch == 1 or not call.has_bias)


def _flattened(sight: Sight, call: Call, packing: Mask) -> Layout:
    valid = None if sight.valid is None else sight.valid.reshape(1, -1)
    return Layout(both(packing, both(sight.band, _valid_keys(valid, call.batch * call.queries))), call.batch > 1)


def _cell_by_cell(sight: Sight, call: Call, documents: Tensor) -> Layout:
    """`documents` numbers each query's. Keys past the queries stay as visible as they were."""
    same = pad(documents[:, None, :, None] == documents[:, None, None], (0, call.keys - call.queries), value=True)
    if sight.dense is None:
        return Layout(both(_whole_rows(sight, call), masks.dense(same)))
    hidden = False if sight.dense.dtype == torch.bool else -torch.inf
    return Layout(masks.dense(torch.where(same.to(sight.dense.device), sight.dense, hidden)))


def _valid_keys(valid: Tensor | None, queries: int) -> Mask | None:
    """As blocks one key wide, which take memory linear in the length and may lie anywhere in a row."""
    return None if valid is None else masks.blocks(valid[:, None, None], (max(queries, 1), 1))
