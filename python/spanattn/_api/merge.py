"""Merging partial results over disjoint keys."""

from collections.abc import Sequence

from torch import Tensor

from spanattn._api.arguments import tensors_of
from spanattn._ops.merge import merge_results


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The `out` and `lse` over all keys, from those over disjoint sets of them. Differentiable.

    Args:
        outs: Tensors `[(B), S, H, Dv]` of one dtype, or one tensor that stacks them.
        lses: As many tensors `[(B), S, H]`, float32 or float64 as `attention` returns them. A row whose `lse` is minus
            infinity adds nothing, whatever its `out` holds.
    """
    outs, lses = tensors_of("outs", outs), tensors_of("lses", lses)
    if len(outs) != len(lses):
        raise ValueError(f"there are {len(outs)} outs and {len(lses)} lses; they must be equally many")
    return merge_results(outs, lses)
