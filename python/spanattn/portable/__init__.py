"""The back end made of PyTorch operations: any device, dtype, head size and option.

A tile is a strip of queries with all the keys that they may see, so its softmax is the plain one. The strip narrows as
its keys grow, which keeps memory linear in the length. Calls arrive validated, with autograd and autocast off, and with
q, k and v as `[batch, tokens, heads, size]`.
"""

from spanattn.portable._append import append
from spanattn.portable._backward import Gradients, backward
from spanattn.portable._forward import forward, forward_into, merge_forward
from spanattn.portable._merge import merge, merge_backward

__all__ = [
    "Gradients",
    "append",
    "backward",
    "forward",
    "forward_into",
    "merge",
    "merge_backward",
    "merge_forward",
]
