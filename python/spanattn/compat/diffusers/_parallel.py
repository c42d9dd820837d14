"""diffusers' context parallelism: each rank has consecutive tokens, and the back end must reach the others."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from spanattn import attention, masks
from spanattn._runtime.options import Precision
from spanattn.compat._masks import both
from spanattn.compat.diffusers._stand_ins import Call
from spanattn.distributed import ContextParallel
from spanattn.distributed._functions import SumOverRanks, spread
from spanattn.distributed._weak_group import WeakGroup
from spanattn.masks import Mask


class Shards(NamedTuple):
    group: WeakGroup
    ring_size: int
    queries: tuple[int, ...]  # of each rank
    keys: tuple[int, ...]

    @staticmethod
    def of(call: Call) -> "Shards":
        config = getattr(call.parallel_config, "context_parallel_config", None)
        if config is None:
            raise ValueError(f"_parallel_config is {call.parallel_config!r}; it must have a context_parallel_config")
        group = config._flattened_mesh.get_group()
        sizes: list[Any] = [(call.q.shape[1], call.k.shape[1])] * group.size()
        if getattr(config, "ulysses_anything", False) or getattr(config, "ring_anything", False):
            dist.all_gather_object(sizes, sizes[0], group)
        return Shards(WeakGroup(group), config.ring_degree, *zip(*sizes, strict=True))

    def own(self, sizes: tuple[int, ...]) -> range:
        rank = self.group().rank()
        return range(sum(sizes[:rank]), sum(sizes[: rank + 1]))


@_disable_dynamo
def attend_shards(call: Call, precision: Precision, pattern: Mask | None = None) -> tuple[Tensor, Tensor]:
    """`out` and `lse`. The pattern is over all ranks' tokens."""
    shards = Shards.of(call)
    if call.attn_mask is not None or shards.queries != shards.keys:
        if pattern is not None:
            raise ValueError("under context parallelism, a sparse mask cannot be joined with the model's attn_mask")
        return _attend_gathered_keys(call, shards, precision)
    return _context(shards, pattern, call.is_causal).attention(
        call.q, call.k, call.v, scale=call.scale, dropout_p=call.dropout_p, precision=precision, return_lse=True
    )


@lru_cache(maxsize=16)
def _context(shards: Shards, pattern: Mask | None, is_causal: bool) -> ContextParallel:
    mask = both(pattern, masks.causal() if is_causal else None)
    sizes = shards.keys
    return ContextParallel(sum(sizes), mask, group=shards.group(), ring_size=shards.ring_size, shard_sizes=sizes)


def _attend_gathered_keys(call: Call, shards: Shards, precision: Precision) -> tuple[Tensor, Tensor]:
    """For what `ContextParallel` does not take: dense masks, and keys that are not the queries' tokens."""
    own_queries, own_keys, all_keys = shards.own(shards.queries), shards.own(shards.keys), sum(shards.keys)

    def gathered(tensor: Tensor, axis: int) -> Tensor:
        own = spread(tensor.movedim(axis, 0), [own_keys], [range(all_keys)])
        whole: Tensor = SumOverRanks.apply(shards.group, own)  # type: ignore[no-untyped-call]
        return whole.movedim(0, axis)

    mask = masks.window(None, 0, align="top_left", shift=own_queries.start) if call.is_causal else None
    if (cells := call.cells()) is not None:
        if call.attn_mask is not None and call.attn_mask.shape == (len(call.k), all_keys):
            cells = call.attn_mask[:, None, None]
        if cells.shape[2] == sum(shards.queries):
            cells = cells[:, :, own_queries.start : own_queries.stop]
        if cells.shape[3] == len(own_keys) < all_keys:
            if cells.shape[2] > 1:
                raise ValueError(
                    f"attn_mask has shape {list(cells.shape)}, and so does not say which of the other ranks' keys "
                    f"each query sees; it must have all {all_keys} keys, or be the same for all queries"
                )
            cells = gathered(cells, 3)
        mask = both(mask, masks.dense(cells))
    k, v = gathered(call.k, 1), gathered(call.v, 1)
    return attention(
        call.q, k, v, mask, scale=call.scale, dropout_p=call.dropout_p, precision=precision, return_lse=True
    )
