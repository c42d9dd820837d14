"""The attention operators' signatures, whose options follow from the fields of `Options`.

Exported programs hold these, so an argument can only be added at the end, with a default.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spanattn._runtime.options import Field

_TYPES = {Tensor: "Tensor", float: "float", bool: "bool", str: "str", torch.dtype: "ScalarType"}
# How many options the first release declared without a default, and how many it had.
_REQUIRED, _RELEASED = 10, 11


def attention_schemas(fields: Sequence[Field]) -> list[str]:
    """Each operator takes the options in the record's order, under the record's names."""
    options = [_argument(field, has_default=n >= _REQUIRED) for n, field in enumerate(fields)]
    qkv, mask = ["Tensor q", "Tensor k", "Tensor v"], ["SymInt[] mask_code", "Tensor[] mask_tensors"]
    forward = ", ".join([*qkv, *mask, *options])
    paged = ", ".join([*qkv, "Tensor? page_table", "Tensor? first_slots", *mask, *options])
    saved = "Tensor dout, Tensor? dlse, Tensor out, Tensor lse, Tensor lse_parts, bool[] wanted"
    rounding = "*, Tensor? out_residual=None, Tensor? weight_excess=None"
    backward = ", ".join([saved, *qkv, *mask, *options[:_RELEASED], rounding, *options[_RELEASED:]])
    return [
        # The results are out, lse, and lse in the two parts that the backward pass reads.
        f"attention({forward}) -> (Tensor, Tensor, Tensor)",
        # What `attention` becomes where autograd records it. It adds out_residual and weight_excess, or empty tensors.
        f"recorded_attention({forward}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        f"paged_attention({paged}) -> (Tensor, Tensor)",
        # `wanted` is for bias, sinks and each dense mask; the result is dq, dk, dv and the wanted gradients.
        f"attention_backward({backward}) -> Tensor[]",
    ]


def _argument(field: Field, has_default: bool) -> str:
    declaration = f"{_TYPES[field.kind]}{'?' if field.default is None else ''} {field.name}"
    return f"{declaration}={field.default!r}" if has_default else declaration
