"""Times attention with each option on a GPU, and cuDNN with those that it has: python examples/time_options.py"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import spanattn
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns

BATCH, TOKENS, HEADS, DEVICE = 2, 4096, 16, torch.device("cuda")
CUDNN_NAMES = {"bias": "attn_mask", "dropout_p": "dropout_p"}

normal = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
def cudnn(*inputs: Tensor, **options: Any) -> Tensor:
    renamed = {CUDNN_NAMES[name]: value for name, value in options.items()}
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    return scaled_dot_product_attention(q, k, v, **renamed).transpose(1, 2)


def speeds(attend: Callable[..., Tensor], size: int, method: Method) -> str:
    inputs = [normal(BATCH, TOKENS, HEADS, size, requires_grad=True) for _ in range(3)]
    out = attend(*inputs)
    passes: dict[str, Callable[[], object]] = {
        "forward": partial(attend, *(tensor.detach() for tensor in inputs)),
        "backward": partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True),
    }
    for call in passes.values():
        call()
    watches = {name: Stopwatch(call, DEVICE, method) for name, call in passes.items()}
    for name in shuffled_turns(list(watches), method):
        watches[name].take_turn()
    product = 2 * BATCH * HEADS * TOKENS**2 * size
    forward, backward = (product / watch.median_ms() / 1e9 for watch in watches.values())
    return f"{2 * forward:4.0f} {5 * backward:4.0f}"


def main(method: Method) -> None:
    print(f"TFLOP/s forward and backward; {method}")
    every: list[dict[str, Any]] = [
        {},
        {"sinks": normal(HEADS)},
        {"softcap": 50.0},
        {"alibi_slopes": torch.logspace(-0.5, -8, HEADS, base=2, device=DEVICE)},
        {"dropout_p": 0.1},
        {"bias": normal(1, HEADS, TOKENS, TOKENS)},
    ]
    for options in every:
        sides: dict[str, Callable[..., Any]] = {"spanattn": spanattn.attention}
        if options.keys() <= CUDNN_NAMES.keys():
            sides["cuDNN"] = cudnn
        for who, attend in sides.items():
            cells = (f"{size}: {speeds(partial(attend, **options), size, method)}" for size in (64, 128, 256))
            print(f"{next(iter(options), 'none'):13}{who:9}", *cells, sep=" | ")


if __name__ == "__main__":
    main(Method(turn_ms=100))
