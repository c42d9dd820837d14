"""One training step of an attention layer over packed documents that are spread across the ranks.

torchrun --standalone --nproc-per-node 4 examples/context_parallel.py
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import spanattn
from spanattn import masks
from spanattn.distributed import ContextParallel

HEADS, HEAD_SIZE = 4, 64
OFFSETS = [0, 700, 2900, 3001]


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Rotary embeddings of `[tokens, heads, head size]`."""
    angles = positions[:, None, None] * 10000 ** -torch.linspace(0, 1, HEAD_SIZE // 2, device=x.device)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)


def loss_of(layer: torch.nn.Linear, x: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """These tokens' share of the mean over all."""
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
        q, k, v = layer(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).unbind(-3)
        out = attend(rotate(q, positions), rotate(k, positions), v)
    return (out.flatten(-2) - x).square().sum() / OFFSETS[-1]


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)  # the same weights and data on every rank
    layer = torch.nn.Linear(HEADS * HEAD_SIZE, 3 * HEADS * HEAD_SIZE, bias=False, device=device)
    x = torch.randn(OFFSETS[-1], HEADS * HEAD_SIZE, device=device)
    mask = masks.packed(OFFSETS) & masks.causal()

    cp = ContextParallel(len(x), mask, heads=HEADS)
    (gradient,) = torch.autograd.grad(
        loss_of(layer, cp.shard(x, dim=0), cp.positions(device), cp.attention), layer.weight
    )
    dist.all_reduce(gradient)

    if dist.get_rank() == 0:
        alone = loss_of(
            layer, x, torch.arange(len(x), device=device), lambda q, k, v: spanattn.attention(q, k, v, mask)
        )
        (expected,) = torch.autograd.grad(alone, layer.weight)
        difference = (gradient - expected).norm() / expected.norm()
        print(f"{cp.strategy} on {dist.get_world_size()} x {device.type}; rank 0 holds {cp.local_tokens} tokens")
        print(f"The gradient differs from one device's by {difference:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
