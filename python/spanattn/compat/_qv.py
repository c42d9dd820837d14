"""q.k + qv.v, as one product of longer heads. Their size also gives upstream's default scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from spanattn._api.arguments import need_tensor
from spanattn._runtime.modes import is_recorded, needs_operator
from spanattn._runtime.options import CacheLayout


def check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    need_tensor("qv", qv)
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv has shape {list(qv.shape)}; it must be q's with v's head size")


class Joined(NamedTuple):
    """The longer keys."""

    k: Tensor
    cache_layout: CacheLayout
    has_values_first: bool

    def queries(self, q: Tensor, qv: Tensor) -> Tensor:
        qv = qv.reshape(*q.shape[:-1], qv.shape[-1])
        return torch.cat([qv, q] if self.has_values_first else [q, qv], -1)


def joined(q: Tensor, k: Tensor, v: Tensor, is_cache: bool) -> Joined:
    """A cache is never copied, and nor are k and v that are the two ends of one tensor's heads."""
    if not needs_operator(q, k, v) and not is_recorded(k, v):
        for first, second in ((v, k), (k, v)):
            if _continues(first, second):
                size = first.shape[-1] + second.shape[-1]
                return Joined(first.as_strided((*first.shape[:-1], size), first.stride()), "plain", first is v)
    if is_cache:
        return Joined(k, "split", True)
    return Joined(torch.cat([v, k], -1), "plain", True)


def _continues(first: Tensor, second: Tensor) -> bool:
    return (
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and (first.dtype, first.is_neg(), first.shape[:-1]) == (second.dtype, second.is_neg(), second.shape[:-1])
        and first.stride() == second.stride()
        and first.storage_offset() + first.shape[-1] * first.stride(-1) == second.storage_offset()
    )
