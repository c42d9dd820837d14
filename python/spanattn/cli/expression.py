"""Reads a mask from text such as `packed([0, 300, 1024]) & causal`. The text is parsed, and never run."""

import ast
import inspect
import math
from typing import Any

import torch

from spanattn import masks
from spanattn.cli.common import UsageError

# The others are classes, or need tensors or functions.
NAMES = [
    name for name in masks.__all__ if name not in ("Mask", "Tiles", "top_blocks", "from_function", "from_block_mask")
]

Size = tuple[int, int]


def parse_mask(text: str) -> tuple[masks.Mask, Size | None]:
    """The mask, and its numbers of queries and keys where one of its terms says what they are."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"cannot read {text!r}: {error.args[0]}") from None
    return _evaluate(tree.body)


def _evaluate(node: ast.expr) -> tuple[masks.Mask, Size | None]:
    match node:
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as operator, right):
            (first, first_size), (second, second_size) = _evaluate(left), _evaluate(right)
            return first & second if isinstance(operator, ast.BitAnd) else first | second, first_size or second_size
        case ast.Name(name):
            return _call(name, [], {})
        case ast.Call(ast.Name(name), arguments, keywords) if name in NAMES:
            named = {keyword.arg or "**": _literal(keyword.value) for keyword in keywords}
            return _call(name, [_literal(argument) for argument in arguments], named)
    raise _not_a_mask(ast.unparse(node))


def _call(name: str, positional: list[Any], named: dict[str, Any]) -> tuple[masks.Mask, Size | None]:
    if name not in NAMES:
        raise _not_a_mask(name)
    function = getattr(masks, name)
    signature = inspect.signature(function)
    try:
        given = signature.bind(*positional, **named)
    except TypeError as error:
        raise UsageError(f"{name}({', '.join(signature.parameters)}): {error}") from None
    given.apply_defaults()
    mask = function(*positional, **named)
    return mask.mask if isinstance(mask, masks.Tiles) else mask, _stated_size(name, given.arguments)


def _stated_size(name: str, given: dict[str, Any]) -> Size | None:
    if name == "tiles":
        return math.prod(given["grid"]), math.prod(given["grid"])
    if name in ("neighborhood", "radial"):
        return given["tokens"], given["tokens"]
    if name == "documents":
        return torch.tensor(given["ids"]).shape[-1], torch.tensor(given["ids"]).shape[-1]
    if name == "packed":
        queries, keys = given["cu_seqlens_q"], given["cu_seqlens_k"] or given["cu_seqlens_q"]
        if all(torch.tensor(offsets).dim() == 1 and offsets for offsets in (queries, keys)):
            return max(queries), max(keys)
    if name in ("blocks", "dense"):
        shape = torch.tensor(given["keep" if name == "blocks" else "mask"]).shape
        block = given.get("block_size", 1)
        block_queries, block_keys = (block, block) if isinstance(block, int) else block
        if len(shape) >= 2:
            return shape[-2] * block_queries, shape[-1] * block_keys
    return None


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise UsageError(f"{ast.unparse(node)} is not a number, a quoted string, None or a list of them") from None


def _not_a_mask(text: str) -> UsageError:
    return UsageError(f"{text} is not a mask; use {', '.join(NAMES)}, combined with & and |")
