"""FlexAttention's masks, converted once for all layers.

Flex reads a mask's lists, and whatever its function reads, at every call. So each call records the function again, and
compares all that with copies.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.weak import WeakIdKeyDictionary

from spanattn._runtime.streams import is_capturing
from spanattn.masks import Mask
from spanattn.masks._function import Function, mask_of, of_block_mask, tree_of
from spanattn.masks._function._block_lists import block_lists, lists_of
from spanattn.masks._function._program import BATCH, HEAD, Program, plainly, record
from spanattn.masks._geometry import Extent
from spanattn.masks._terms import FULL, HIDDEN, SQUARE

Result = TypeVar("Result")

# Flex's mask that hides nothing has one such block, and serves any length.
_WHOLE_AXES = (1 << 30, 1 << 30)


class _Source(NamedTuple):
    """All that a mask's cells follow from."""

    description: tuple[object, ...]
    tensors: list[Tensor]

    @staticmethod
    def of(block_mask: BlockMask, program: Program, extent: Extent) -> "_Source":
        tensors, reads = [*lists_of(block_mask), *program.constants.values()], program.result.reads
        sizes = (BATCH in reads and extent.batch, extent.queries, extent.keys, HEAD in reads and extent.heads)
        kinds = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        return _Source((program.steps, program.result, block_mask.BLOCK_SIZE, sizes, kinds), tensors)

    def copy(self) -> "_Source":
        with plainly():
            return _Source(self.description, [tensor.clone() for tensor in self.tensors])

    def equals(self, other: "_Source") -> bool:
        """With one wait for the GPU."""
        if self.description != other.description:
            return False
        pairs = list(zip(self.tensors, other.tensors, strict=True))
        differences = [torch.ne(*pair).any() for pair in pairs if not pair[0].is_cpu]
        is_same_on_host = all(torch.equal(*pair) for pair in pairs if pair[0].is_cpu)
        return is_same_on_host and not (differences and any(torch.stack(differences).tolist()))


# By the tensor of indices, which outlasts FSDP's taking a mask apart.
_converted = WeakIdKeyDictionary()


@_disable_dynamo
def under_block_mask(block_mask: BlockMask, extent: Extent, attend: Callable[[Mask], Result]) -> Result:
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; it must be a BlockMask or one of spanattn.masks")
    tokens, device = (extent.queries, extent.keys), block_mask.kv_indices.device
    if tuple(block_mask.seq_lengths) != tokens and block_mask.BLOCK_SIZE != _WHOLE_AXES:
        raise ValueError(f"block_mask was made for {tuple(block_mask.seq_lengths)} queries and keys, not for {tokens}")
    if is_capturing(device):
        raise RuntimeError(
            "a BlockMask cannot be read while a CUDA graph is captured; "
            "pass spanattn.masks.from_block_mask(block_mask), made beforehand"
        )
    program = record(block_mask.mask_mod, device)
    source = _Source.of(block_mask, program, extent)
    kept, mask = _converted.get(block_mask.kv_indices, (None, None))
    if kept is None or not source.equals(kept):
        mask = of_block_mask(block_mask, program, extent.batch, extent.heads, tokens)
        _converted[block_mask.kv_indices] = source.copy(), mask
    return attend(mask)


def make_block_mask(mask_mod: Function, extent: Extent, device: torch.device) -> BlockMask:
    program = record(mask_mod, device)
    tree = tree_of(program, extent, device)
    with plainly():
        squares = tree.all_squares().expand(extent.batch, extent.heads, -1, -1)
        is_full = squares == FULL
        # Flex counts a block that ends past the tokens as partial.
        is_full[:, :, extent.queries // SQUARE :] = is_full[..., extent.keys // SQUARE :] = False
        maps = torch.stack([(squares != HIDDEN) & ~is_full, is_full])
        (counts, columns), (q_counts, rows) = block_lists(maps), block_lists(maps.mT.contiguous())
    lists = [own[n] for pair in ((counts, columns), (q_counts, rows)) for n in (0, 1) for own in pair]
    block_mask = BlockMask(extent[1:3], *lists, (SQUARE, SQUARE), mask_mod)  # type: ignore[call-arg, arg-type]
    _converted[block_mask.kv_indices] = _Source.of(block_mask, program, extent).copy(), mask_of(program, tree)
    return block_mask
