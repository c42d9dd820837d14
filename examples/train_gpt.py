"""Trains a small GPT twice from the same weights and batches, on PyTorch's attention and on ours, and compares losses.

The text is the source of a few standard modules, read as bytes, so nothing is downloaded.
"""

import argparse
import difflib
import inspect
import logging
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import spanattn
from spanattn import masks

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # of [batch, tokens, heads, size]

WIDTH, HEADS, LAYERS, VOCABULARY = 256, 4, 4, 256
CAUSAL = masks.causal()
LARGEST_GAP = 0.02  # between the two losses at any step, relative


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return spanattn.attention(q, k, v, CAUSAL)


def pytorchs(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.project_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project_in(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.project_out(self.attention(q, k, v).flatten(2))
        return torch.add(x, self.mlp(x))


class Gpt(nn.Module):
    def __init__(self, attention: Attention, tokens: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(tokens, WIDTH))
        blocks = (Block(attention) for _ in range(LAYERS))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, text: Tensor) -> Tensor:
        logits: Tensor = self.layers(self.embed(text) + self.positions)
        return logits


def train(attention: Attention, steps: int, batch: int, tokens: int, device: str) -> list[float]:
    source = "".join(inspect.getsource(module) for module in (argparse, difflib, inspect, logging))
    windows = torch.tensor(list(source.encode()), device=device).unfold(0, tokens + 1, 1)
    torch.manual_seed(0)
    model = Gpt(attention, tokens).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    losses = []
    for starts in torch.randint(len(windows), (steps, batch)):
        text = windows[starts]
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):  # most CPUs are slow in bfloat16
            loss = functional.cross_entropy(model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = vars(parser.parse_args())
    pairs = list(zip(train(pytorchs, **arguments), train(ours, **arguments), strict=True))

    print("step  PyTorch  spanattn")
    for step in sorted({*range(0, len(pairs), 20), len(pairs) - 1}):
        print(f"{step + 1:4}  {pairs[step][0]:7.4f}  {pairs[step][1]:8.4f}")
    gaps = [abs(own / theirs - 1) for theirs, own in pairs]
    print(f"largest gap: {max(gaps):.2%}")
    if not all(gap <= LARGEST_GAP for gap in gaps):
        sys.exit("the loss curves part")


if __name__ == "__main__":
    main()
