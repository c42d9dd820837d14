"""The mask that a model hands to its layers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn import masks
from spanattn.compat._masks import both, flash_band
from spanattn.compat.transformers._cached_keys import CachedKeys
from spanattn.masks import Mask


class LayerMask:
    """Geometry in a dense mask's place. The layers of a forward pass share it, and so its plans."""

    ndim = 4  # transformers leaves such a mask alone when `generate` hands it back

    def __init__(
        self,
        band: Mask | None,
        cells: Mask | None = None,
        starts: Tensor | None = None,
        cached_keys: CachedKeys | None = None,
    ) -> None:
        """`cells` indexes batch rows and tokens, as padding does. `starts` marks packed sequences' first tokens.

        `cached_keys` shows the same cells, to a call that needs no gradients.
        """
        self.cells, self.cached_keys = cells, cached_keys
        self.unpacked = both(band, cells)
        # The last packed form, and the tensors that it was made from.
        self._packed = None if starts is None else self._pack(_offsets(starts))
        self._source: tuple[Tensor | None, Tensor | None] = (None, None)

    def packed_at(self, q_offsets: Tensor, k_offsets: Tensor | None) -> Mask | None:
        """The mask over the batch's rows laid end to end."""
        if self._source[0] is not q_offsets or self._source[1] is not k_offsets:
            self._packed, self._source = self._pack(q_offsets, k_offsets), (q_offsets, k_offsets)
        return self._packed

    def packed_by(self, position_ids: Tensor | None, batch: int, tokens: int) -> Mask | None:
        """The same, if the model found packing or the positions restart. Looking at them waits for the device."""
        if self._packed is not None or position_ids is None or position_ids is self._source[0]:
            return self._packed
        if self.cells is None and tokens > 1 and position_ids.shape in ((1, tokens), (batch, tokens)):
            restarts = position_ids[:, 1:] == position_ids.amin(1, keepdim=True)
            offsets = _offsets(pad(restarts, (1, 0), value=True).expand(batch, tokens))
            self._packed = self._pack(offsets) if len(offsets) > batch + 1 else None
        self._source = (position_ids, None)
        return self._packed

    def _pack(self, q_offsets: Tensor, k_offsets: Tensor | None = None) -> Mask | None:
        return both(masks.packed(q_offsets, k_offsets), self.unpacked)


def from_flags(
    is_causal: bool, sliding_window: int | tuple[int, int] | None, padding: Tensor | None, queries: int, keys: int
) -> LayerMask:
    """What transformers' FlashAttention path makes of the same arguments."""
    if isinstance(sliding_window, int):
        sliding_window = (sliding_window - 1, sliding_window - 1)
    cells = None if padding is None else valid_keys(padding[:, padding.shape[1] - keys :], queries)
    return LayerMask(flash_band(is_causal, sliding_window or (-1, -1)), cells)


def valid_keys(padding: Tensor, queries: int) -> Mask:
    """As blocks one key wide, which take memory linear in the length and may lie anywhere in a row."""
    return masks.blocks(padding[:, None, None].bool(), (max(queries, 1), 1))


def _offsets(starts: Tensor) -> Tensor:
    marks = pad(starts.flatten(), (0, 1), value=True)
    if torch.compiler.is_compiling():  # sizes cannot depend on values there, so the spare sequences are empty
        return torch.where(marks, torch.arange(len(marks), device=marks.device), len(marks) - 1).sort().values
    return marks.nonzero().flatten()
