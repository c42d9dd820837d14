"""A call's way to the runtime: through an operator, through autograd, or straight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spanattn._ops.gradients import recorded_forward
from spanattn._ops.operators import through_operator
from spanattn._runtime import passes
from spanattn._runtime.calls import Call
from spanattn._runtime.key_sources import Contiguous
from spanattn._runtime.modes import is_dtensor, needs_operator, requires_gradient
from spanattn._runtime.options import LEARNABLE, Options
from spanattn._runtime.placing import place
from spanattn._runtime.records import replaced
from spanattn._runtime.results import Wanted

_OUT, _WITH_LSE, _WITH_LSE_BY_HEAD = Wanted(), Wanted(lse=True), Wanted(lse=True, lse_by_head=True)


def attend(
    call: Call,
    need_lse: bool,
    lse_by_head: bool = False,
    update: Callable[[], tuple[Tensor, Tensor]] | None = None,
) -> tuple[Tensor, Any]:
    """`out`, and `lse` at least if it is needed. `lse_by_head` is a wish; see `Wanted`.

    `update` is for calls without gradients. It may write to the cache, and gives the q and k to use. An eager call
    that is refused does not reach it.
    """
    q, k, v, _, options, source = call
    learnt = first_learnt(call) if torch.is_grad_enabled() else None
    if learnt is not None and not isinstance(source, Contiguous):
        raise ValueError(
            f"{learnt} requires a gradient, but a call with page_table or first_slots is forward only; "
            "make it under torch.no_grad()"
        )
    if learnt is not None:
        options.need_gradients(k)
    if options.dropout_p > 0:
        call = replaced(call, options=seeded(options, q))

    if needs_operator(q, k, v):
        if update is not None:
            q, k = update()
            call = replaced(call, q=q, k=k)
        if is_dtensor(q) or is_dtensor(k) or is_dtensor(v):
            from spanattn._ops.sharded import attend_shards  # DTensor is slow to import

            return attend_shards(call, attend)
        return through_operator(call)
    if learnt is not None:
        return recorded_forward(place(call, borrows=False), lse_by_head)
    placed = place(call)
    if update is not None:
        passes.prepare(placed)
        q, k = update()
        placed = placed._replace(q=q, k=k)
    return passes.forward(placed, _OUT if not need_lse else _WITH_LSE_BY_HEAD if lse_by_head else _WITH_LSE)[:2]


def seeded(options: Options, q: Tensor) -> Options:
    """Draws dropout's seed outside the operator, which so stays a function that checkpointing and graphs can replay."""
    if not options.dropout_p > 0 or options.dropout_seed is not None:
        return options
    seed = torch.randint(-(1 << 63), (1 << 63) - 1, (1,), dtype=torch.int64, device=q.device)
    return replaced(options, dropout_seed=seed)


def first_learnt(call: Call) -> str | None:
    """The name of an argument that requires a gradient."""
    q, k, v, mask, options, _ = call
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if requires_gradient(tensor):
            return name
    for name in LEARNABLE:
        if (option := getattr(options, name)) is not None and requires_gradient(option):
            return name
    return "the mask" if mask is not None and mask._is_learnt() else None
