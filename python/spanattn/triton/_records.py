"""The kernels' arguments. The host fills them with tensors and numbers, which a kernel sees as Triton's values.

In a record, `Vectors` come before any field that may be None: Triton 3.6 otherwise loses their constant stride.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Config:
    """All that a kernel is compiled for, besides its tensors' dtypes and alignment, and which of them are given."""

    own: int  # a tile's tokens on the axis that a program owns
    other: int  # and on the axis that streams past it
    warps: int
    stages: int
    is_split: bool = False  # dk and dv have a launch each, since the registers cannot hold both
    precision: str = "ieee"  # how float32 is multiplied
    owns_keys: bool = False
    writes_dk: bool = True
    writes_dv: bool = True
    head_size: int = 0
    value_size: int = 0
    head_width: int = 0  # those two, padded to powers of two
    value_width: int = 0
    scales_first: bool = False  # otherwise scores stay unscaled until their row's peak has been subtracted
    is_paged: bool = False
    merges: bool = False
    accumulates: bool = False


class Vectors(NamedTuple):
    """`[(batch), tokens, heads, channels]` and its strides."""

    data: Any
    batch: Any
    token: Any
    head: Any
    channel: Any

    @staticmethod
    def of(tensor: Tensor) -> "Vectors":
        batch, token, head, _ = _strides(tensor, 4)
        return Vectors(tensor, batch, token, head, tensor.stride(-1))


class Numbers(NamedTuple):
    """`[(batch), tokens, heads]` and its strides."""

    data: Any
    batch: Any
    token: Any
    head: Any

    @staticmethod
    def of(tensor: Tensor) -> "Numbers":
        return Numbers(tensor, *_strides(tensor, 3))


class Cells(NamedTuple):
    """What broadcasts to `[batch, heads, own, other]`, and its strides."""

    data: Any
    batch: Any
    head: Any
    own: Any
    other: Any

    @staticmethod
    def of(tensor: Tensor, transposed: bool = False) -> "Cells":
        batch, head, row, column = _strides(tensor, 4)
        return Cells(tensor, batch, head, column, row) if transposed else Cells(tensor, batch, head, row, column)


class Table(NamedTuple):
    """What broadcasts to `[sequences, columns]`, and its strides."""

    data: Any
    sequence: Any
    column: Any

    @staticmethod
    def of(tensor: Tensor) -> "Table":
        return Table(tensor, *_strides(tensor, 2))


class Axis(NamedTuple):
    """The queries or the keys."""

    edges: Any  # int64. Packed: 0, the offsets and `total`. Padded: the lengths.
    first: Any  # the call's first token in the whole problem
    tokens: Any  # of the call
    total: Any  # of the whole problem


class Sequences(NamedTuple):
    """How the own tokens from `begin` to `end` are cut into jobs, and the band that limits what each sees."""

    own: Axis
    other: Axis
    is_padded: Any
    is_packed: Any
    begin: Any
    end: Any
    jobs: Any
    jobs_a_row: Any
    segments: Any  # packed: the sequences, and a stretch before and after them
    segment_of_job: Any
    first_job: Any  # of each segment
    follows_grid: Any  # tiles start at multiples of their size, as a pattern's do, and not at their sequence
    # Bounds on other - own, counted from the sequence's two beginnings and from its two ends.
    lower_from_begin: Any
    upper_from_begin: Any
    lower_from_end: Any
    upper_from_end: Any
    has_documents: Any
    documents: Table  # int64 [batch, own tokens, 2]: where each one's document begins and ends among the others


class Pattern(NamedTuple):
    """What the mask holds besides its sequences and its band."""

    lists: Any  # int32 [jobs, heads, length]: the numbers of full and partial tiles, and the tiles in that order
    job: Any  # the strides of those
    head: Any
    has_bits: Any
    bits: Cells  # int32: a row for each `grain` own tokens, and a bit for each other token
    grain: Any


class Plan(NamedTuple):
    sequences: Sequences
    pattern: Pattern


class Spoiled(NamedTuple):
    """The own tokens that a bad value affects."""

    is_audited: Any
    flags: Table  # bytes, [batch, tokens]


class Heads(NamedTuple):
    keys: Any
    group: Any  # query heads for each of those
    first: Any  # the call's first query head in the whole problem


class Dropout(NamedTuple):
    seed: Any
    threshold: Any
    gain: Any


class Scoring(NamedTuple):
    """An option that is not used is None, and is not compiled."""

    scale: Any
    exponent_scale: Any  # turns a difference of the kernel's scores into a power of two
    softcap: Any
    addends: Any  # `Cells` for a bias and for each additive mask
    slopes: Any
    dropout: Any


class Paging(NamedTuple):
    table: Any
    first_slots: Any
    pages: Any
    page_size: Any
    capacity: Any


class Inputs(NamedTuple):
    q: Vectors
    k: Vectors
    v: Vectors
    heads: Heads
    scoring: Scoring
    paging: Any


class Outputs(NamedTuple):
    """As `Results`. Any but `out` may be None."""

    out: Vectors
    out_residual: Any
    lse: Any
    peak: Any  # these two are `lse_parts`: a row's highest score in the kernel's units,
    log_total: Any  # and the binary logarithm of its sum of weights relative to that
    weight_excess: Any
    lse_residual: Any
    max_scores: Any


class RowTerms(NamedTuple):
    """What the queries' backward kernel leaves for the keys'. Each is float32 `[batch, heads, queries and gaps]`."""

    peak: Any  # infinite in a row without keys
    log_total: Any
    delta: Any  # sum(P * dP) - dlse
    batch: Any
    head: Any


def _strides(tensor: Tensor, axes: int) -> list[int]:
    """An axis of one element gets 0, so that it broadcasts and cannot spoil the alignment."""
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [0] * (axes - len(strides)) + strides
