"""The attention operators under `torch.vmap`: one call with the samples as more heads, or else a call for each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.autograd_function import custom_function_call_vmap_helper
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch.utils._pytree import tree_leaves, tree_map

from spanattn.masks._terms import HEAD_AXES, MADE_FOR, ONE_HEAD, decode

Arguments = dict[str, Any]

# The axis of heads, from the end, of each argument and result that has one.
_ARGUMENT_HEADS = {
    **dict.fromkeys(("q", "k", "v", "out", "dout", "out_residual", "lse_parts"), -2),
    **dict.fromkeys(("lse", "dlse", "weight_excess"), -1),
}
_RESULT_HEADS = {
    "attention": (-2, -1, -2),
    "recorded_attention": (-2, -1, -2, -2, -1),
    "attention_backward": (-2, -2, -2),
    "paged_attention": None,  # folding would copy the cache for each sample
}


def register_vmap_rules(registry: torch.library.Library) -> None:
    for name in _RESULT_HEADS:
        registry.impl(name, partial(_batched, name), "FuncTorchBatched")


def _batched(name: str, *values: Any, **keywords: Any) -> Any:
    """What `torch.library.register_vmap` would register, but that refuses tensors that are passed by keyword."""
    operator = getattr(torch.ops.spanattn, name).default
    arguments = {own.name: value for own, value in zip(operator._schema.arguments, values, strict=False)} | keywords

    def rule(info: Any, dims: tuple[Arguments], arguments: Arguments) -> tuple[Any, Any]:
        if (heads := _RESULT_HEADS[name]) is not None and _can_fold(arguments, dims[0]):
            return _as_heads(operator, heads, info.batch_size, arguments, dims[0])
        return _one_by_one(operator, info.batch_size, arguments, dims[0])

    interpreter: Any = retrieve_current_functorch_interpreter()
    return custom_function_call_vmap_helper(interpreter, rule, lambda named: operator(**named), arguments)


def _can_fold(arguments: Arguments, dims: Arguments) -> bool:
    """Whether all samples and heads have one mask, and no option has a value or a gradient for each."""
    terms = decode(arguments["mask_code"], arguments["mask_tensors"])
    heads = [
        (t, HEAD_AXES[term.kind]) for term in terms if term.kind in HEAD_AXES for t in term.tensors if t is not None
    ]
    return not (
        any(isinstance(value, Tensor) for name, value in arguments.items() if name not in _ARGUMENT_HEADS)
        or any(dim is not None for dim in tree_leaves(dims["mask_tensors"]))
        or any(tensor.dim() >= -axis and tensor.shape[axis] != 1 for tensor, axis in heads)
        or any(term.kind == MADE_FOR and term.numbers[2] & ONE_HEAD for term in terms)
        or arguments.get("cache_layout") == "flash_mla"
        or any(arguments.get("wanted", ()))
    )


def _as_heads(
    operator: Any, result_heads: tuple[int, ...], samples: int, arguments: Arguments, dims: Arguments
) -> tuple[Any, Any]:
    folded = dict(arguments)
    for name, axis in _ARGUMENT_HEADS.items():
        if (tensor := arguments.get(name)) is not None:
            each = tensor.expand(samples, *tensor.shape) if dims[name] is None else tensor.movedim(dims[name], 0)
            folded[name] = each.movedim(0, axis - 1).flatten(axis - 1, axis)
    results = operator(**folded)
    # A result that the call has no use for is one empty axis.
    places = [None if t.dim() == 1 else t.dim() + axis for t, axis in zip(results, result_heads, strict=True)]
    unfolded = [t if at is None else t.unflatten(at, (samples, -1)) for t, at in zip(results, places, strict=True)]
    return type(results)(unfolded), type(results)(places)


def _one_by_one(operator: Any, samples: int, arguments: Arguments, dims: Arguments) -> tuple[Any, Any]:
    def sample(number: int) -> Any:
        return tree_map(lambda value, dim: value if dim is None else value.select(dim, number), arguments, dims)

    results = tree_map(lambda *each: torch.stack(each), *[operator(**sample(number)) for number in range(samples)])
    return results, tree_map(lambda _: 0, results)
