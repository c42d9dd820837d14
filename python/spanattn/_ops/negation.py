"""Operators that take views with torch's negative bit, whose memory holds the opposites of their values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def implement(registry: torch.library.Library, name: str, function: Callable[..., Any]) -> None:
    """Registers `function` for every device, and resolves its arguments as it runs.

    torch would resolve them while it traces, by a clone from which inductor drops the sign.
    """

    def run(*arguments: Any, **keywords: Any) -> Any:
        return function(*map(_resolved, arguments), **keywords)

    registry.impl(name, run, "CompositeExplicitAutograd")
    registry.impl(name, torch.library.fallthrough_kernel, "Negative")


def _resolved(argument: Any) -> Any:
    if type(argument) is list and argument and isinstance(argument[0], Tensor):
        return [*map(_resolved, argument)]
    if argument is not None and isinstance(argument, Tensor) and argument.is_neg():
        return argument.resolve_neg()
    return argument
