"""Hands a call to PyTorch's memory-efficient GPU kernel, where that means exactly what we do.

Its flash kernel does not: it scales a score and subtracts the maximum in one step, which fails on huge scores.
"""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention

from spanattn._runtime.options import Options
from spanattn.masks._geometry import Geometry
from spanattn.masks._terms import BAND, UNBOUNDED
from spanattn.portable._softmax import scale_of

# The kernel maps batch rows and heads to axes of its grid, and loads 16 bytes at a time.
_LONGEST_GRID_AXIS = 65535
_ELEMENTS_A_LOAD = 8
# It multiplies by the scale in float32, and mishandles one that is not positive.
_SAFE_SCALES = (2.0**-20, 1.0)
_OPTIONS = {"backend", "out_dtype", "scale", "scale_tensor"}


def suits_pytorch(q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options) -> bool:
    """Whether PyTorch's GPU kernels can express the call, which is then causal if its mask has a program."""
    # Causal alignments differ unless the lengths are equal.
    is_causal = q.shape[1] == k.shape[1] and [(term.kind, *term.numbers[:2]) for term in geometry.program] == [
        (BAND, -UNBOUNDED, 0)
    ]
    layout = (geometry.q_offsets, geometry.q_lengths, geometry.k_lengths)
    scale = scale_of(q, options)
    return not (
        not q.is_cuda
        or geometry.part is not None
        or q.dtype not in (torch.bfloat16, torch.float16)
        or k.dtype != q.dtype
        or (geometry.program and not is_causal)
        or any(tensor is not None for tensor in layout)
        or not options.in_use() <= _OPTIONS
        or options.out_dtype not in (None, q.dtype)
        or not _SAFE_SCALES[0] <= scale <= _SAFE_SCALES[1]
        or not (q.numel() and v.numel())
        or max(q.shape[0], q.shape[2]) > _LONGEST_GRID_AXIS
        or not all(_is_aligned(tensor) for tensor in (q, k, v))
    )


def fused_forward(q: Tensor, k: Tensor, v: Tensor, geometry: Geometry, options: Options) -> Tensor | None:
    """`out`, or None if the kernel cannot serve the call. Its lse goes unused: ROCm builds differ in the base."""
    if not suits_pytorch(q, k, v, geometry, options):
        return None
    is_causal, scale = bool(geometry.program), scale_of(q, options)
    if k.shape[2] != q.shape[2]:
        k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], 2) for tensor in (k, v))
    q, k, v = (tensor.detach().transpose(1, 2) for tensor in (q, k, v))
    if not can_use_efficient_attention(SDPAParams(q, k, v, None, 0.0, is_causal, False)):
        return None
    # The public function could choose another kernel, and only a global switch would stop it.
    out: Tensor = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, None, False, is_causal=is_causal, scale=scale
    )[0]
    return out.transpose(1, 2).contiguous()


def _is_aligned(tensor: Tensor) -> bool:
    counts = (tensor.data_ptr() // tensor.element_size(), tensor.shape[3], *tensor.stride()[:3])
    return tensor.stride(3) == 1 and all(count % _ELEMENTS_A_LOAD == 0 for count in counts)
