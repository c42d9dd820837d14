"""Unmasked and causal calls as PyTorch's cuDNN kernel takes them."""

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from spanattn._runtime import faults
from spanattn._runtime.calls import PlacedCall
from spanattn._runtime.portable_calls import inputs_of
from spanattn.portable._fused import suits_pytorch
from spanattn.portable._softmax import scale_of


def serves(call: PlacedCall) -> bool:
    q, k, v, geometry, pages = inputs_of(call)
    if pages is not None or any(t.is_neg() for t in (q, k, v)) or not suits_pytorch(q, k, v, geometry, call.options):
        return False
    is_grouped = q.shape[2] != k.shape[2]
    return can_use_cudnn_attention(SDPAParams(*_by_head(q, k, v), None, 0.0, bool(geometry.program), is_grouped))


def forward(call: PlacedCall) -> Tensor:
    q, k, v, geometry, _ = inputs_of(call)
    faults.raise_earlier(q.device)
    # The public function could choose another kernel, and only a global switch would stop it.
    with torch._C._DisableAutocast():
        out: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *_by_head(q, k, v), None, False, is_causal=bool(geometry.program), scale=scale_of(q, call.options)
        )[0]
    out = out.transpose(1, 2).contiguous()
    return (out if call.q.dim() == 4 else out[0]).detach()


def _by_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (tensor.detach().transpose(1, 2) for tensor in (q, k, v))
    return q, k, v
