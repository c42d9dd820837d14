"""q.k + qv.v, as one product of longer heads. Their size also gives upstream's default scale."""

import torch
from torch import Tensor

from spanattn._api.arguments import need_tensor
from spanattn._runtime.modes import is_recorded, needs_operator


def check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    need_tensor("qv", qv)
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(f"qv has shape {list(qv.shape)}; it must be q's with v's head size")


def with_qv(qv: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The longer q and k. The latter is no copy where k and v are the two ends of one latent cache's heads."""
    qv = qv.reshape(*q.shape[:-1], v.shape[-1])
    if not needs_operator(q, k, v) and not is_recorded(k, v):
        for first, second, queries in ((v, k, (qv, q)), (k, v, (q, qv))):
            if _continues(first, second):
                size = first.shape[-1] + second.shape[-1]
                return torch.cat(queries, -1), first.as_strided((*first.shape[:-1], size), first.stride())
    return torch.cat([q, qv], -1), torch.cat([k, v], -1)


def _continues(first: Tensor, second: Tensor) -> bool:
    return (
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and (first.dtype, first.is_neg(), first.shape[:-1]) == (second.dtype, second.is_neg(), second.shape[:-1])
        and first.stride() == second.stride()
        and first.storage_offset() + first.shape[-1] * first.stride(-1) == second.storage_offset()
    )
