"""Our operator inside LightX2V's `dynamic_sparse_attn`, whose own list of operators is closed."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from spanattn import masks
from spanattn._runtime.options import Precision
from spanattn.compat.lightx2v._backends import attend

_OPERATORS: dict[str, Precision] = {
    "spanattn": "full",
    "spanattn_8bit": "8bit",
    "spanattn_operator": "full",
    "spanattn_operator_8bit": "8bit",
}


def with_our_operators(upstream: type) -> type:
    if getattr(upstream, "has_spanattn", False):
        return upstream

    class DynamicSparseAttnWeight(upstream):  # type: ignore[misc]
        has_spanattn = True

        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            """Some models pass their settings, and the others set attributes of the class."""
            setting: Mapping[str, Any] = (arguments[0] if arguments else keywords.get("config")) or {}
            precision = _OPERATORS.get(setting.get("operator", type(self).operator))
            if precision is None:
                super().__init__(*arguments, **keywords)
                return
            hidden = float(setting.get("sparsity_ratio", self.sparsity_ratio))
            if not 0 <= hidden < 1:
                raise ValueError(f"sparsity_ratio is {hidden}; it must be at least 0 and below 1")
            self.config = dict(setting)
            self.apply_func = partial(_attend_top_blocks, 1 - hidden, precision)

    return DynamicSparseAttnWeight


def _attend_top_blocks(
    keep: float, precision: Precision, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    return attend(masks.top_blocks(q, k, keep), precision, q, k, v, *args, **kwargs)
