"""What is appended to a cache."""

from typing import NamedTuple

from torch import Tensor


class NewTokens(NamedTuple):
    """What to append. Named as in `spanattn_appending`, in the order of the operator's arguments."""

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    cu_seqlens: Tensor | None = None
    page_table: Tensor | None = None
    first_slots: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    positions: Tensor | None = None
    q: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    interleaved: bool = False
    queries_share_position: bool = False
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Those that are given, by name."""
        return [(name, getattr(self, name)) for name in _TENSOR_FIELDS if getattr(self, name) is not None]


# Older compilers can neither slice a named tuple nor read its fields' names.
_TENSOR_FIELDS = tuple(name for name in NewTokens._fields if NewTokens._field_defaults.get(name) is None)
