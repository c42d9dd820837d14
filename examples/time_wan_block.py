"""Times a transformer block of Wan 14B's size, and its self-attention alone, with PyTorch's attention and with ours.

    python examples/time_wan_block.py

Without a GPU everything is scaled down.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import spanattn
from spanattn import masks
from spanattn._runtime.options import Precision
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.cli.common import chosen_device, device_name, positive_int

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
GRIDS = {"480p": (21, 30, 52), "720p": (21, 45, 80)}


class AttentionLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm_q, self.norm_k = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x: Tensor, context: Tensor, attend: Attention, turns: Tensor | None = None) -> Any:
        projections = (self.norm_q(self.q(x)), self.norm_k(self.k(context)), self.v(context))
        q, k, v = (tensor.unflatten(2, (-1, 128)) for tensor in projections)
        if turns is not None:
            pairs = (torch.view_as_complex(tensor.float().unflatten(3, (-1, 2))) for tensor in (q, k))
            q, k = (torch.view_as_real(pair * turns).flatten(3).to(v.dtype) for pair in pairs)
        return self.out(attend(q, k, v).reshape(x.shape))


class WanBlock(nn.Module):
    """Modulated self-attention with rotary positions, cross-attention to the text, and a feed-forward layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.self_attention, self.cross_attention = AttentionLayer(width), AttentionLayer(width)
        self.feed_forward = nn.Sequential(nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width))
        self.norm = nn.LayerNorm(width)
        self.modulation = nn.Parameter(torch.randn(6, width) / 2)

    def forward(self, x: Tensor, text: Tensor, turns: Tensor, attend: Attention) -> Any:
        shift, scale, gate, shift_2, scale_2, gate_2 = self.modulation
        modulated = self.norm(x) * (1 + scale) + shift
        x = x + gate * self.self_attention(modulated, modulated, attend, turns)
        x = x + self.cross_attention(self.norm(x), text, pytorch_attention)
        return x + gate_2 * self.feed_forward(self.norm(x) * (1 + scale_2) + shift_2)


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """cuDNN's kernel is PyTorch's fastest on Hopper."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def contenders(grid: tuple[int, int, int]) -> dict[str, Attention]:
    near = masks.neighborhood(math.prod(grid), grid[0], coefficient=[1.0, 0.5, 0.056])

    def ours(mask: masks.Mask | None, precision: Precision) -> Attention:
        return lambda q, k, v: spanattn.attention(q, k, v, mask, precision=precision)

    return {
        "PyTorch, dense": pytorch_attention,
        "dense": ours(None, "full"),
        "dense, 8 bits": ours(None, "8bit"),
        "neighborhood": ours(near, "full"),
        "neighborhood, 8 bits": ours(near, "8bit"),
    }


def median_ms(calls: dict[str, Callable[[], object]], device: torch.device, method: Method) -> list[float]:
    for call in calls.values():
        call()
    watches = {name: Stopwatch(call, device, method) for name, call in calls.items()}
    for name in shuffled_turns(list(calls), method):
        watches[name].take_turn()
    return [watch.median_ms() for watch in watches.values()]


@torch.no_grad()
def time_block(name: str, grid: tuple[int, int, int], device: torch.device, method: Method) -> None:
    tokens, (heads, hidden) = math.prod(grid), (40, 13824) if device.type == "cuda" else (2, 512)
    with device:
        block = WanBlock(heads * 128, hidden).bfloat16()
        x, text = (torch.randn(1, length, heads * 128, dtype=torch.bfloat16) for length in (tokens, 512))
        qkv = torch.randn(3, 1, tokens, heads, 128, dtype=torch.bfloat16)
        angles = torch.arange(tokens)[:, None, None] * 1e4 ** -torch.linspace(0, 1, 64)
    run, field = partial(block, x, text, torch.complex(angles.cos(), angles.sin())), contenders(grid)
    alone = median_ms({who: partial(attend, *qkv) for who, attend in field.items()}, device, method)
    whole = median_ms({who: partial(run, attend) for who, attend in field.items()}, device, method)
    print(f"\n{f'{name}: {tokens:,} tokens':<24}{'attention ms':>14}{'x PyTorch':>11}{'block ms':>10}{'x PyTorch':>11}")
    for who, own, total in zip(field, alone, whole, strict=True):
        print(f"{who:<24}{own:14.1f}{alone[0] / own:11.2f}{total:10.1f}{whole[0] / total:11.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turn-ms", type=positive_int, default=Method.turn_ms, help="default: %(default)s")
    device, method = chosen_device(None), Method(turn_ms=parser.parse_args().turn_ms)
    print(f"{device_name(device)}, torch {torch.__version__}, bfloat16")
    for name, grid in GRIDS.items():
        time_block(name, grid if device.type == "cuda" else (5, grid[1] // 3, grid[2] // 3), device, method)


if __name__ == "__main__":
    main()
