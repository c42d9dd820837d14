"""A mask as a pytree, whose leaves are its tensors."""

import json
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils import _pytree as pytree

from spanattn.masks._mask import Mask
from spanattn.masks._terms import Term, decode, encode

# The terms' integers, and the leaf that each of their tensors is. Exported programs store both.
Context = tuple[tuple[int, ...], tuple[int, ...]]

# FSDP takes every layer's arguments apart and puts them together again, which must not cost a mask its plans.
_taken_apart: WeakValueDictionary[tuple[Context, tuple[int, ...]], Mask] = WeakValueDictionary()


def _flatten(mask: Mask) -> tuple[list[Any], Context]:
    if mask._flat is not None:
        return list(mask._flat[0]), mask._flat[1]
    code, tensors = encode(mask._terms)
    # A tensor that is used twice is one leaf: a tracer would take the two for one input, whatever is passed later.
    leaves: list[Any] = []
    places = []
    for tensor in tensors:
        same = [n for n, leaf in enumerate(leaves) if leaf is tensor]
        places.append(same[0] if same else len(leaves))
        if not same:
            leaves.append(tensor)
    context = (tuple(code), tuple(places))
    if not torch.compiler.is_compiling() and all(type(number) is int for number in code):
        _taken_apart[context, tuple(map(id, leaves))] = mask
    return leaves, context


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Any]], Context]:
    leaves, context = _flatten(mask)
    return [(pytree.SequenceKey(n), leaf) for n, leaf in enumerate(leaves)], context


def _unflatten(values: Iterable[Any], context: Context) -> Mask:
    leaves, (code, places) = tuple(values), context
    if not torch.compiler.is_compiling() and all(type(number) is int for number in code):
        original = _taken_apart.get((context, tuple(map(id, leaves))))
        if original is not None:
            return original
    mask = Mask(decode(code, [leaves[n] for n in places]), leaves)
    mask._flat = (leaves, context)
    return mask


def _read_context(text: str) -> Context:
    code, places = json.loads(text)
    return tuple(code), tuple(places)


pytree.register_pytree_node(
    Mask,
    _flatten,
    _unflatten,
    serialized_type_name="spanattn.masks.Mask",
    to_dumpable_context=json.dumps,
    from_dumpable_context=_read_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
# A saved program holds its example inputs, which torch.load must be able to read.
torch.serialization.add_safe_globals([Mask, Term])
