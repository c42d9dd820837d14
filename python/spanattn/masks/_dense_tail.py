"""A video's mask, with tokens after the video that see and are seen by all."""

from torch import Tensor
from torch.nn.functional import pad

from spanattn.masks import spans
from spanattn.masks._mask import Mask
from spanattn.masks._terms import BLOCKS, Term


def with_dense_tail(mask: Mask, video: int, tokens: int) -> Mask:
    """`mask` is one map of blocks or one list of spans, over the first `video` tokens."""
    if tokens == video:
        return mask
    ((kind, (rows, columns, _), tensors),) = mask._terms
    if kind == BLOCKS and (keep := tensors[0]) is not None:
        tensors = (pad(keep, (0, -(-tokens // columns) - keep.shape[-1], 0, -(-tokens // rows) - keep.shape[-2])),)
    borrowed: tuple[Tensor, ...] = tuple(t for t in tensors if t is not None) if mask._borrowed else ()
    tail = spans([[video, tokens], [0, video]], [[0, tokens], [video, tokens]])
    return Mask((Term(kind, (rows, columns, tokens), tensors),), borrowed) | tail
