"""The mask that a model hands to its layers."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from spanattn.compat.transformers._cached_keys import CachedKeys
from spanattn.compat.transformers._sight import Call, Layout, Sight, layout_of
from spanattn.compat.transformers._stand_in import StandIn


class LayerMask(StandIn):
    """Geometry in the place of eager attention's additive mask. The layers of a forward pass share its plans."""

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        sight: Sight,
        pattern: Callable[[], Tensor | None] | None,
        cached_keys: CachedKeys | None,
    ) -> None:
        """`pattern` draws the cells without the padding. `cached_keys` serves calls that need no gradients."""
        super().__init__(shape, dtype, device)
        self.sight, self._pattern, self.cached_keys = sight, pattern, cached_keys
        # The last layout, with the call and the layer that it was made for.
        self._kept: tuple[Layout, Call, nn.Module] | None = None

    def _build(self) -> Tensor:
        visible = self.sight.dense if self._pattern is None else self._pattern()
        assert visible is not None
        if self.sight.valid is not None:
            visible = visible & self.sight.valid[:, None, None]
        return torch.where(visible, visible.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)

    def layout(self, module: nn.Module, call: Call) -> Layout:
        if self.built is not None:  # the model has had the tensor, and may have written to it
            is_first = False if self.sight.chunk else self.sight.is_first
            return layout_of(Sight(valid=self.sight.valid, dense=self.built, is_first=is_first), call)
        if torch.compiler.is_compiling():
            return layout_of(self.sight, call)
        if self._kept is None or not self._still_serves(module, call, *self._kept[1:]):
            mask, is_flat = layout_of(self.sight, call, looks_for_padding=True)
            self._kept = (Layout(None if mask is None else mask.frozen(), is_flat), call, module)
        return self._kept[0]

    @staticmethod
    def _still_serves(module: nn.Module, call: Call, kept_call: Call, first_layer: nn.Module) -> bool:
        if not all(a is b or (isinstance(a, (int, str)) and a == b) for a, b in zip(call, kept_call, strict=True)):
            return False
        # A layer that comes again, unless to recompute for a backward pass, may bring new values in the same tensors.
        is_next_pass = module is first_layer and torch._C._current_graph_task_id() == -1
        return not is_next_pass or (call.position_ids is None and call.q_offsets is None)
