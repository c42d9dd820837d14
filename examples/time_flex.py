"""Times `compat.flex_attention` beside compiled FlexAttention on a GPU: python examples/time_flex.py [NAME ...]"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from flex_masks import Recipe, recipes
from torch import Tensor
from torch._functorch import config
from torch.nn.attention import flex_attention as pytorchs

from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.compat import flex_attention as ours

TOKENS, HEADS, DEVICE = 32768, 32, torch.device("cuda")


def steps(
    create: Callable[..., Any], attend: Callable[..., Any], recipe: Recipe, inputs: list[Tensor]
) -> dict[str, Any]:
    build = partial(create, recipe.function, recipe.batch, recipe.heads, TOKENS, TOKENS, DEVICE)
    q, k, v, dout = inputs
    shared = build()
    out = attend(q, k, v, block_mask=shared)
    return {
        "results": (out.detach(), *torch.autograd.grad(out, (q, k, v), dout, retain_graph=True)),
        "mask": build,
        "mask, forward": lambda: attend(q, k, v, block_mask=build()),
        "forward": partial(attend, q, k, v, block_mask=shared),
        "backward": partial(torch.autograd.grad, out, (q, k, v), dout, retain_graph=True),
    }


def prepare(recipe: Recipe) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each side's steps, once they have given the same results."""
    shape = (recipe.batch or 1, HEADS, TOKENS, 128)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=n < 3) for n in range(4)]
    torch.compiler.reset()
    compiled = [torch.compile(f, dynamic=False) for f in (pytorchs.create_block_mask, pytorchs.flex_attention)]
    theirs, own = (
        steps(compiled[0], compiled[1], recipe, inputs),
        steps(ours.create_block_mask, ours.flex_attention, recipe, inputs),
    )
    for expected, result in zip(theirs.pop("results"), own.pop("results"), strict=True):
        if not (error := float((result - expected).float().norm() / expected.float().norm())) < 0.01:
            raise AssertionError(f"the results differ by {error}")
    return theirs, own


def main(names: list[str], method: Method) -> None:
    every = recipes(TOKENS, HEADS, DEVICE)
    config.donated_buffer = False  # or the backward pass could not be repeated
    print(f"ms for Flex and for spanattn, and their ratio; {method}")
    for name in names or every:
        sides = dict(zip(("flex", "spanattn"), prepare(every[name]), strict=True))
        print(f"{name:16}", end="")
        for step in sides["flex"]:
            watches = {who: Stopwatch(own[step], DEVICE, method) for who, own in sides.items()}
            for who in shuffled_turns(list(watches), method):
                watches[who].take_turn()
            theirs, own = (watch.median_ms() for watch in watches.values())
            print(f" | {step} {theirs:6.2f} {own:6.2f} {theirs / own:5.2f}", end="")
        print()


if __name__ == "__main__":
    main(sys.argv[1:], Method(turns=1, turn_ms=100))
