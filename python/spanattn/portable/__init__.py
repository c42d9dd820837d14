"""The back end made of PyTorch operations: any device, dtype, head size and option.

A tile is a strip of queries with all the keys that they may see, so its softmax is the plain one. The strip narrows as
its keys grow, which keeps memory linear in the length. Calls arrive validated, with autograd and autocast off, and with
q, k and v as `[batch, tokens, heads, size]`.
"""

from spanattn.portable._backward import Gradients, backward
from spanattn.portable._forward import forward, merge_forward

__all__ = ["Gradients", "backward", "forward", "merge_forward"]
