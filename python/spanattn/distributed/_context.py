"""The public class."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler

from spanattn._api.arguments import PerHead, need_tensor, read_inputs, read_options
from spanattn._ops.attention import seeded
from spanattn._runtime.modes import is_recorded
from spanattn._runtime.options import Options, Precision
from spanattn._runtime.parts import place_whole
from spanattn._runtime.streams import to_device
from spanattn._runtime.views import need_memory
from spanattn.distributed._agreement import agreement
from spanattn.distributed._functions import Attend, Gather, Holding, SumOverRanks, select, spread
from spanattn.distributed._layout import Layout, cheapest, heads_of, ring_sizes, stretches_of
from spanattn.distributed._link import Link, Message
from spanattn.distributed._quantised import QuantisedRing, travels_quantised
from spanattn.distributed._quantised_team import QuantisedTeam
from spanattn.distributed._ranges import common, count, union
from spanattn.distributed._ring import Ring
from spanattn.distributed._schedule import Schedule
from spanattn.distributed._traffic import Traffic, post
from spanattn.distributed._ulysses import Team
from spanattn.distributed._weak_group import WeakGroup, read_group
from spanattn.distributed._work import Work
from spanattn.masks import Mask, _integer
from spanattn.masks._geometry import Extent, Part

SPARE_PROCESSORS = 4


class ContextParallel:
    """Self-attention over `tokens` tokens that are spread across a group. Build it once, on every rank of the group.

    `cp.gather(cp.attention(cp.shard(q), cp.shard(k), cp.shard(v)))` equals `attention(q, k, v, mask)`.

    Args:
        tokens: The length of the whole token axis, replicated tokens included.
        mask: Any but a dense one, over the whole axis. Its values are read now.
        group: By default the world.
        strategy: `"ring"` passes keys round, `"ulysses"` trades tokens for heads, and `"hybrid"` does both. `"auto"`
            is the ring, or, given `heads`, whichever moves the fewest bytes while dividing the query heads evenly.
        ring_size: How many shards pass keys round; it divides the ranks.
        heads: For `"auto"`: the number of heads, or those of the queries and of the keys.
        replicated: Consecutive positions whose tokens every rank holds, such as a video's text.
        shard_sizes: Gives the ranks these many consecutive tokens, replicated ones apart, instead of equal work.
        spare_processors: The multiprocessors that the kernels leave to a ring's transfers, which use no more.
        check_calls: Whether ranks compare their arguments at every call, or only now.
    """

    @_disable_dynamo  # compiled code would open the ranks' channel again, which can hang
    def __init__(
        self,
        tokens: int,
        mask: Mask | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        strategy: Literal["auto", "ring", "ulysses", "hybrid"] = "auto",
        ring_size: int | None = None,
        heads: int | tuple[int, int] | None = None,
        replicated: range = range(0),
        shard_sizes: Sequence[int] | None = None,
        spare_processors: int = SPARE_PROCESSORS,
        check_calls: bool = True,
    ) -> None:
        group = read_group(group)
        self._group, rank, ranks = WeakGroup(group), group.rank(), group.size()
        with agreement(group, "ContextParallel") as claims:
            self.tokens, self._spare_processors = _count("tokens", tokens), _count("spare_processors", spare_processors)
            if mask is not None and not isinstance(mask, Mask):
                raise TypeError(f"mask is a {type(mask).__name__}; it must be one of spanattn.masks")
            self._replicated = _read_replicated(replicated, self.tokens)
            head_counts = None if heads is None else _read_heads(heads)
            ring_size = None if ring_size is None else _integer("ring_size", ring_size)
            sizes = ring_sizes(strategy, ranks, ring_size, head_counts[0] if head_counts else None)
            stretches = None
            if shard_sizes is not None:
                shard_sizes = [_integer("shard_sizes", size) for size in shard_sizes]
                stretches = stretches_of(shard_sizes, self._replicated, self.tokens, ranks)
            self._work = Work(self.tokens, mask)
            claims.update(tokens=self.tokens, mask=self._work.fingerprint(), strategy=strategy, ring_size=ring_size)
            claims.update(heads=head_counts, replicated=replicated, shard_sizes=shard_sizes, check_calls=check_calls)
            claims.update(spare_processors=self._spare_processors)

        layouts = (Layout(self._work, ranks, size, stretches) for size in sizes)
        self._layout = layout = cheapest(layouts, head_counts or (1, 1))
        self.strategy: str = layout.strategy
        self.ring_size: int = layout.ring_size
        self._is_alone = ranks == 1
        self._check_calls = check_calls and not self._is_alone
        self._is_connected = self._is_alone
        self._link: Link | None = None
        self._holding = Holding.of(layout.tokens[rank], self._replicated)
        self.local_tokens: int = count(self._holding.held)
        shard, self._member = divmod(rank, layout.team_size)
        self._schedule = Schedule(layout.routes, shard)
        members = layout.team(shard)
        team = Team(self._group, members, [count(layout.tokens[member]) for member in members], self._member)
        self._team = team if layout.team_size > 1 else None

    def positions(self, device: torch.device | str = "cpu") -> Tensor:
        """Where each local token stands on the whole token axis: int64 `[local_tokens]`, rising."""
        stretches = [torch.arange(held.start, held.stop, device="cpu") for held in self._holding.held or [range(0)]]
        return to_device(torch.cat(stretches), torch.device(device))

    def shard(self, tensor: Tensor, dim: int = -3) -> Tensor:
        """A copy of this rank's tokens, from a tensor that has all of them along `dim`. No rank waits for another."""
        _check_tokens("the tensor to shard", tensor, dim, self.tokens)
        # torch.compile cannot take `len` of a range that differs between calls.
        pieces = [tensor.narrow(dim, held.start, held.stop - held.start) for held in self._holding.held or [range(0)]]
        return torch.cat(pieces, dim)

    @_disable_dynamo
    def gather(self, tensor: Tensor, dim: int = -3) -> Tensor:
        """All tokens in order, on every rank. The gradient of the local tokens is their part of this rank's."""
        with self._agreement("gather") as claims:
            _check_tokens("the tensor to gather", tensor, dim, self.local_tokens)
            claims.update(tensor=_without_tokens(tensor, dim))
        if self._is_alone:
            return tensor.clone(memory_format=torch.contiguous_format)
        owned = self._holding.keep_owned(tensor.movedim(dim, 0))
        whole: Tensor = Gather.apply(self._group(), self._layout.tokens, owned)  # type: ignore[no-untyped-call]
        return whole.movedim(0, dim).contiguous()

    # fmt: off
    @overload
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, bias: None = None, softcap: float = 0.0,
        alibi_slopes: PerHead | None = None, sinks: PerHead | None = None, dropout_p: float = 0.0,
        deterministic: bool = False, return_lse: Literal[True], out_dtype: torch.dtype | None = None,
        backend: str | None = None, precision: Precision = "full",
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, bias: None = None, softcap: float = 0.0,
        alibi_slopes: PerHead | None = None, sinks: PerHead | None = None, dropout_p: float = 0.0,
        deterministic: bool = False, return_lse: Literal[False] = False, out_dtype: torch.dtype | None = None,
        backend: str | None = None, precision: Precision = "full",
    ) -> Tensor: ...
    # fmt: on
    @_disable_dynamo
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        bias: None = None,
        softcap: float = 0.0,
        alibi_slopes: PerHead | None = None,
        sinks: PerHead | None = None,
        dropout_p: float = 0.0,
        deterministic: bool = False,
        return_lse: bool = False,
        out_dtype: torch.dtype | None = None,
        backend: str | None = None,
        precision: Precision = "full",
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The local tokens' results, from their q, k and v. The keywords are `attention`'s, but `bias` is refused."""
        keywords: dict[str, object] = {
            "scale": scale,
            "bias": bias,
            "softcap": softcap,
            "alibi_slopes": alibi_slopes,
            "sinks": sinks,
            "dropout_p": dropout_p,
            "deterministic": deterministic,
            "out_dtype": out_dtype,
            "backend": backend,
            "precision": precision,
        }
        with self._agreement("attention") as claims:
            q, k, v = read_inputs(q, k, v, None)
            options = read_options(q, keywords)
            self._check_inputs(q, k, v, options)
            whole = Extent.of(q, k)._replace(queries=self.tokens, keys=self.tokens)
            placement = place_whole(self._work.mask, whole, q, k, v, options)
            shard_tokens = self.tokens // self.ring_size
            parcel_tokens = shard_tokens if self.ring_size > 1 else self.tokens // self._layout.team_size
            is_quantised = not self._is_alone and travels_quantised(
                shard_tokens, parcel_tokens, q, k, v, placement, Part.all_of(whole), options
            )
            claims.update(_claims_of(q, k, v, options), return_lse=bool(return_lse))
            claims["whether its GPU takes K and V in 8 bits"] = is_quantised
        options = seeded(options, q)
        if not self._is_connected:
            # NCCL's first operation on a group needs every rank, and a rank may have no message to send or receive.
            dist.all_reduce(q.new_zeros(1, dtype=torch.float32), group=self._group())
            if self.ring_size > 1:
                self._link = Link.of(self._group(), q.device, self._spare_processors)
            self._is_connected = True
        if options.dropout_seed is not None and not self._is_alone:
            dist.broadcast(options.dropout_seed, dist.get_global_rank(self._group(), 0), self._group())

        team_size, key_heads = self._layout.team_size, k.shape[-2]
        shares = [heads_of(member, team_size, whole.heads, key_heads) for member in range(team_size)]
        schedule = self._schedule_by_transfer if is_quantised else self._schedule
        kind: Callable[..., Ring] = QuantisedRing if is_quantised else Ring
        if is_quantised and self.ring_size == 1 and self._team is not None:
            kind = partial(QuantisedTeam, team=self._team, shares=shares, owners=self._layout.tokens)
        ring = kind(
            schedule,
            Traffic(schedule, self._post),
            placement,
            whole,
            shares[self._member],
            whole.heads // max(key_heads, 1),
            options,
            self._spare_processors,
        )
        has_batch = q.dim() == 4
        owned = (self._holding.keep_owned(t.transpose(0, 1) if has_batch else t.unsqueeze(1)) for t in (q, k, v))
        results = Attend.run(ring, self._team, shares, return_lse, *owned, options.sinks)
        # The gradient of an index would be a copy; that of `squeeze` is a view.
        out, *lse = (
            (t.transpose(0, 1) if has_batch else t.squeeze(1)).contiguous() for t in map(self._replicate, results)
        )
        return (out, lse[0]) if return_lse else out

    @cached_property
    def _schedule_by_transfer(self) -> Schedule:
        if self.ring_size == 1:
            return Schedule.of_team(self._layout.routes, self._layout.tokens, self._member)
        return Schedule(self._layout.routes, self._schedule.index, by_transfer=True)

    def _agreement(self, action: str) -> AbstractContextManager[dict[str, object]]:
        return agreement(self._group(), action) if self._check_calls else nullcontext({})

    def _check_inputs(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
        if options.bias is not None:
            raise ValueError("bias is given, but it grows with the square of the tokens; ContextParallel takes none")
        if is_recorded(q, k, v, options.sinks):
            options.need_gradients(k)
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            _check_tokens(name, tensor, -3, self.local_tokens)
            if tensor.device != q.device:
                raise ValueError(f"{name} is on {tensor.device}; it must be on q's device, {q.device}")

    def _post(self, sends: Sequence[Message], receives: Sequence[Message]) -> Callable[[], None]:
        def addressed(messages: Sequence[Message]) -> list[Message]:
            return [(self._layout.team(shard)[self._member], tensor) for shard, tensor in messages]

        return post(self._group(), addressed(sends), addressed(receives), self._link)

    def _replicate(self, result: Tensor) -> Tensor:
        """From the results of the tokens that this rank computed, those of the tokens that it holds."""
        if not self._replicated or self._is_alone:
            return result
        owned, shared = self._holding.owned, [self._replicated]
        mine = union(common(owned, shared))
        everyones = SumOverRanks.apply(self._group, spread(select(result, owned, mine), mine, shared))  # type: ignore[no-untyped-call]
        before, after = (common(owned, [side]) for side in (range(shared[0].start), range(shared[0].stop, self.tokens)))
        return torch.cat([select(result, owned, before), everyones, select(result, owned, after)])


def _count(name: str, value: int) -> int:
    if (number := _integer(name, value)) < 0:
        raise ValueError(f"{name} is {number}; it must not be negative")
    return number


def _read_heads(heads: int | Sequence[int]) -> tuple[int, int]:
    counts = [_integer("heads", n) for n in (heads if isinstance(heads, (tuple, list)) else (heads, heads))]
    if len(counts) != 2 or min(counts) < 1 or counts[0] % counts[1]:
        raise ValueError(f"heads is {heads}; it must be positive: one number, or the query heads and a divisor of them")
    return counts[0], counts[1]


def _read_replicated(replicated: range, tokens: int) -> range:
    if not isinstance(replicated, range):
        raise TypeError(f"replicated is a {type(replicated).__name__}; it must be a range of positions")
    if replicated and (replicated.step != 1 or replicated.start < 0 or replicated.stop > tokens):
        raise ValueError(f"replicated is {replicated}; it must hold consecutive positions from 0 to {tokens}")
    return replicated or range(0)


def _check_tokens(name: str, tensor: Tensor, dim: int, tokens: int) -> None:
    need_tensor(name, tensor)
    need_memory(name, tensor)
    if not -tensor.dim() <= dim < tensor.dim() or tensor.shape[dim] != tokens:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have {tokens} tokens along axis {dim}")


def _without_tokens(tensor: Tensor, dim: int) -> str:
    sizes = ["tokens" if axis == dim % tensor.dim() else str(size) for axis, size in enumerate(tensor.shape)]
    return f"[{', '.join(sizes)}] of {tensor.dtype} on {tensor.device.type}"


def _claims_of(q: Tensor, k: Tensor, v: Tensor, options: Options) -> dict[str, object]:
    claims: dict[str, object] = {name: _without_tokens(t, -3) for name, t in (("q", q), ("k", k), ("v", v))}
    claims.update((name, list(v.shape) if isinstance(v, Tensor) else v) for name, v in options._asdict().items())
    # A rank that builds no graph would leave the others alone in the backward pass.
    return {**claims, "whether gradients are needed": is_recorded(q, k, v, options.sinks)}
