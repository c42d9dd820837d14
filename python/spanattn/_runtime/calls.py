"""One call of attention, before and after its mask is placed."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from spanattn._runtime.key_sources import CONTIGUOUS, KeySource
from spanattn._runtime.options import LEARNABLE, Options
from spanattn.masks import Mask
from spanattn.masks._placement import Placement
from spanattn.masks._terms import DENSE, Term


class Call(NamedTuple):
    """The arguments, once they have been read. A compiler can trace it."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask | None
    options: Options
    key_source: KeySource


class PlacedCall(NamedTuple):
    """What a back end runs: every tensor is real, and lies on q's device. The placement may be that of a part."""

    q: Tensor
    k: Tensor
    v: Tensor
    placement: Placement | None
    options: Options
    key_source: KeySource = CONTIGUOUS


def learnable_tensors(options: Options, terms: Sequence[Term]) -> list[Tensor | None]:
    """All but q, k and v that can take a gradient: the learnable options, and then each dense mask."""
    return [*[getattr(options, name) for name in LEARNABLE], *[term.tensors[0] for term in terms if term.kind == DENSE]]
