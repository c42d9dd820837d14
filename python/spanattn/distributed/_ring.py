"""One rank's passes over its shard's schedule. Tensors are `[tokens, batch, heads, size]`, with the rank's heads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from spanattn._runtime import passes
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.merge import narrowed
from spanattn._runtime.options import Options, lse_dtype
from spanattn._runtime.parts import Partial, call_on, new_results, options_of
from spanattn._runtime.results import Results
from spanattn.distributed._layout import Heads, regular_heads
from spanattn.distributed._ranges import overlap, place_in
from spanattn.distributed._schedule import Schedule, Step
from spanattn.distributed._traffic import Pair, Traffic
from spanattn.masks._geometry import Extent, Part
from spanattn.masks._placement import Placement


class Launch(NamedTuple):
    part: Part
    rows: slice
    columns: slice
    heads: slice
    key_heads: slice

    def of_query(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows, :, self.heads].transpose(0, 1)

    def of_keys(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor[self.columns, :, self.key_heads].transpose(0, 1) for tensor in tensors]


@dataclass(frozen=True)
class Ring:
    schedule: Schedule
    traffic: Traffic
    placement: Placement
    whole: Extent
    heads: Heads
    group_size: int  # the query heads that read one key head
    options: Options
    spare_processors: int

    trades_keys_itself: ClassVar[bool] = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, for_gradients: bool = False) -> Results:
        own = self.schedule.tokens
        out = _new_like(q, v.shape[-1:], self.options.out_dtype or q.dtype)
        final = new_results(out, _new_like(q, (), lse_dtype(q.dtype)), q.dtype, for_gradients)
        partials = {rows: Partial(final.map(itemgetter(place_in(own, rows))), q.dtype) for rows in self.schedule.merged}

        begun: list[Part] = []
        for n, launch, call in self._calls(q, k, v):
            queries, is_final = launch.part.queries, launch.part.queries in self.schedule.final
            if is_final:
                results = final.map(launch.of_query)
            else:
                rows, partial = next(item for item in partials.items() if overlap(item[0], queries))
                results = partial.results.map(launch._replace(rows=place_in([rows], queries)).of_query)
            # Merging is slow, and the first call on some rows has nothing to merge with.
            merges = any(overlap(part.queries, queries) and part.heads == launch.part.heads for part in begun)
            begun.append(launch.part)
            passes.forward(
                call, results, merges=merges, for_gradients=for_gradients, spare_processors=self._spare(n + 1)
            )
            del call  # so that its keys are freed before the step after the next has any
        sinks = options_of(Part.all_of(self.whole)._replace(heads=self.heads.queries), self.options, True).sinks
        for partial in partials.values():
            partial.finish(sinks)
        return final

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        results: Results,
        dout: Tensor,
        dlse: Tensor | None = None,
        keep_wide: bool = False,
    ) -> list[Tensor]:
        """dq, dk and dv. They have the dtype of `lse` if they are sums, or with `keep_wide`."""
        dout, results, wide = dout.to(q.dtype), narrowed(results, q.dtype), lse_dtype(q.dtype)
        # A first step of one call writes its gradients, and if no step follows, they are final.
        first, *later = self.schedule.steps
        first_writes = len(first.calls) == 1 and bool(self.heads.queries)
        dtype = q.dtype if first_writes and not (later or keep_wide) else wide
        dq, *sums = (_new_like(tensor, tensor.shape[-1:], dtype) for tensor in (q, k, v))
        if not (first_writes and len(first.calls[0].queries) == len(first.calls[0].keys) == len(q)):
            for gradient in (dq, *sums):
                gradient.zero_()

        def run(launch: Launch, keys: Pair, gradients: Pair, spare: int, accumulate: bool) -> None:
            own_dq, own_q, own_dout = map(launch.of_query, (dq, q, dout))
            own_k, own_v, *dkeys = launch.of_keys([*keys, *gradients])
            passes.backward(
                call_on(launch.part, own_q, own_k, own_v, self.placement, self.options),
                results.map(launch.of_query),
                own_dout,
                None if dlse is None else launch.of_query(dlse),
                into=(own_dq, *dkeys),
                accumulate=accumulate,
                spare_processors=spare,
            )

        returning = None
        for n, keys in self._keys_of_steps(k, v):
            gradients = [torch.zeros_like(tensor, dtype=wide) for tensor in keys] if n else sums
            for launch in self._launches(n):
                run(launch, keys, gradients, max(self._spare(n + 1), self._spare(n - 1)), n > 0 or not first_writes)
            if returning is not None:
                returning()
                returning = None  # frees its buffers before the next are made
            returning = self.traffic.give_back(self.schedule.steps[n], gradients, sums)
        if returning is not None:
            returning()
        return [dq, *sums]

    def _calls(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[int, Launch, PlacedCall]]:
        """Those of the forward pass, each with the number of its step."""
        for n, keys in self._keys_of_steps(k, v):
            for launch in self._launches(n):
                yield n, launch, self._call_on(launch, q, launch.of_keys(keys))

    def _call_on(self, launch: Launch, q: Tensor, own_keys: Pair) -> PlacedCall:
        (k, v), is_final = own_keys, launch.part.queries in self.schedule.final
        return call_on(launch.part, launch.of_query(q), k, v, self.placement, self.options, is_final)

    def _keys_of_steps(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Pair]]:
        """While one step is computed, the next one's keys arrive."""
        keys = [k, v]
        for n, following in enumerate(self.schedule.steps[1:]):
            arriving = self.traffic.fetch(following, (k, v))
            yield n, keys
            keys[:] = arriving()  # in place, so that the caller lets go of the last ones too
        yield len(self.schedule.steps) - 1, keys

    def _launches(self, n: int) -> Iterator[Launch]:
        step = self.schedule.steps[n]
        for heads, key_heads in regular_heads(self.heads.queries, self.group_size):
            for queries, keys, _ in step.calls:
                yield Launch(
                    Part(self.whole, queries, keys, heads),
                    place_in(self.schedule.tokens, queries),
                    place_in(step.keys, keys),
                    place_in([self.heads.queries], heads),
                    place_in([self.heads.keys], key_heads),
                )

    def _spare(self, n: int) -> int:
        """The multiprocessors to leave free while step n's keys or gradients travel."""
        steps: Sequence[Step] = self.schedule.steps[n : n + 1] if n > 0 else ()
        travels = any(source != target for step in steps for source, target, _ in step.incoming + step.outgoing)
        return self.spare_processors if travels else 0


def _new_like(tensor: Tensor, tail: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Its tokens, batch and heads. The first two keep their order in memory, which saves the caller a copy."""
    shape = (*tensor.shape[:3], *tail)
    order = (1, 0) if tensor.stride(1) > tensor.stride(0) else (0, 1)
    return torch.empty_permuted(shape, (*order, *range(2, len(shape))), dtype=dtype, device=tensor.device)
