"""The operator that chooses blocks from q and k: in the library, or else in PyTorch operations."""

from ctypes import c_size_t, sizeof

import torch
from torch import Tensor
from torch.nn.functional import pad

from spanattn._runtime import abi
from spanattn._runtime.library import check, library
from spanattn._runtime.modes import needs_operator
from spanattn._runtime.options import lse_dtype
from spanattn._runtime.streams import current_stream
from spanattn._runtime.views import set_view


def choose(q: Tensor, k: Tensor, share: float, block_size: tuple[int, int]) -> Tensor:
    for name, tensor in (("q", q), ("k", k)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if q.dtype != k.dtype and q.is_floating_point() and k.is_floating_point():  # as autocast leaves them
        q, k = q.float(), k.float()
    if needs_operator(q, k, k):
        keep: Tensor = torch.ops.spanattn.top_blocks(q.detach(), k.detach(), float(share), *block_size)
        return keep
    return _choose(q, k, float(share), *block_size)


def _empty_map(q: Tensor, k: Tensor, _share: float, block_queries: int, block_keys: int) -> Tensor:
    rows, columns = ((t.shape[-3] + size - 1) // size for t, size in ((q, block_queries), (k, block_keys)))
    return q.new_empty((*q.shape[:-3], q.shape[-2], rows, columns), dtype=torch.bool)


def _choose(q: Tensor, k: Tensor, share: float, block_queries: int, block_keys: int) -> Tensor:
    choice, size = abi.BlockChoice(sizeof(abi.BlockChoice)), c_size_t()
    set_view(choice, "q", q)
    set_view(choice, "k", k)
    choice.block_queries, choice.block_keys, choice.share = block_queries, block_keys, share
    if (status := library.spanattn_prepare_top_blocks(choice, size)) == abi.UNSUPPORTED:
        return _choose_portably(q, k, share, block_queries, block_keys)
    check(status)
    keep, workspace = _empty_map(q, k, share, block_queries, block_keys), q.new_empty(size.value, dtype=torch.uint8)
    choice.keep, choice.workspace, choice.workspace_bytes = keep.data_ptr(), workspace.data_ptr(), size.value
    if q.is_cuda:
        choice.stream = current_stream(q.device)
    else:
        choice.threads = torch.get_num_threads()
    check(library.spanattn_top_blocks(choice))
    return keep


def _choose_portably(q: Tensor, k: Tensor, share: float, block_queries: int, block_keys: int) -> Tensor:
    keep = _empty_map(q, k, share, block_queries, block_keys).zero_()
    if keep.numel() == 0:
        return keep
    queries, keys = _means(q, block_queries), _means(k, block_keys).repeat_interleave(q.shape[-2] // k.shape[-2], -3)
    with torch.autocast(q.device.type, enabled=False):
        best = (queries @ keys.mT).argsort(dim=-1, descending=True, stable=True)
    return keep.scatter_(-1, best[..., : max(1, int(share * keep.shape[-1]))], True)


def _means(tensor: Tensor, block: int) -> Tensor:
    """`[..., heads, blocks, size]`."""
    tokens = tensor.shape[-3]
    block = min(block, tokens)
    whole = pad(tensor.detach(), (0, 0, 0, 0, 0, -tokens % block)).unflatten(-3, (-1, block))
    counts = (tokens - torch.arange(0, tokens, block, device=tensor.device)).clamp(max=block)
    means: Tensor = whole.sum(-3, dtype=lse_dtype(tensor.dtype)).transpose(-3, -2) / counts[:, None]
    return means


_registry = torch.library.Library("spanattn", "FRAGMENT")
_registry.define("top_blocks(Tensor q, Tensor k, float share, SymInt block_queries, SymInt block_keys) -> Tensor")
_registry.impl("top_blocks", _choose, "CompositeExplicitAutograd")
_registry.impl("top_blocks", torch.library.fallthrough_kernel, "Negative")  # `set_view` resolves the sign
torch.library.register_fake("spanattn::top_blocks", _empty_map, lib=_registry)
