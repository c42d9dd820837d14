"""Times what docs/cpu.md reports beside the benchmark: a second thread's gain, and a sparse mask's cost.

python examples/time_cpu.py threads neighborhood
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import spanattn
from spanattn import masks

TURNS = 5
HEAD_SIZE = 128
Call = Callable[[], object]


def passes(q_len: int, k_len: int, heads: int, mask: masks.Mask | None = None) -> dict[str, Call]:
    q, k, v = (torch.randn(n, heads, HEAD_SIZE, dtype=torch.bfloat16).requires_grad_() for n in (q_len, k_len, k_len))
    out = spanattn.attention(q, k, v, mask)
    dout = torch.randn_like(out)
    return {
        "forward": lambda: spanattn.attention(q, k, v, mask),
        "backward": lambda: torch.autograd.grad(out, (q, k, v), dout, retain_graph=True),
    }


def seconds(call: Call, threads: int) -> float:
    torch.set_num_threads(threads)
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def time_threads() -> None:
    for q_len, k_len, heads in ((4096, 4096, 4), (4096, 4096, 1), (1, 262144, 1)):
        for name, call in passes(q_len, k_len, heads).items():
            gain = statistics.median(seconds(call, 1) / seconds(call, 2) for _ in range(TURNS))
            print(f"{q_len} x {k_len} x {heads} heads, {name}: two threads are {gain:.2f} x one")


def time_neighborhood() -> None:
    tokens, threads = 8190, torch.get_num_threads()
    mask = masks.neighborhood(tokens, num_frames=21)
    density = int(mask.to_dense(tokens, tokens).count_nonzero()) / tokens**2
    dense = passes(tokens, tokens, 1)
    for name, call in passes(tokens, tokens, 1, mask).items():
        share = statistics.median(seconds(call, threads) / seconds(dense[name], threads) for _ in range(TURNS))
        print(f"density {density:.3f}, {name}: {share / density:.2f} x dense time x density")


if __name__ == "__main__":
    timings = {"threads": time_threads, "neighborhood": time_neighborhood}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(timings))
    for chosen in parser.parse_args().names:
        timings[chosen]()
