"""Times the CPU kernels beside PyTorch and the processor's peak, decoding, short sequences, threads and a mask.

python examples/time_cpu.py peak decoding short neighborhood threads
"""

import argparse
import ctypes
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import spanattn
from spanattn import masks
from spanattn._runtime.library import cpu_level

TURNS = 9
HEAD_SIZE = 128
ROOT = Path(__file__).resolve().parents[1]
# By the instructions that multiply.
PEAK_FLAGS = {
    "avx2": "-DSPANATTN_LANES=8 -DSPANATTN_PER_WORD=1 -mavx2 -mfma",
    "avx512": "-DSPANATTN_LANES=16 -DSPANATTN_PER_WORD=1 -march=skylake-avx512",
    "avx512_bf16": "-DSPANATTN_LANES=16 -DSPANATTN_PER_WORD=2 -march=cooperlake",
    "amx": "-DSPANATTN_LANES=16 -DSPANATTN_PER_WORD=2 -march=sapphirerapids",
}
Call = Callable[[], object]


def passes(
    q_len: int,
    k_len: int,
    heads: int,
    attend: Callable[..., Tensor] = spanattn.attention,
    dtype: torch.dtype = torch.bfloat16,
    *,
    batch: int = 1,
    size: int = HEAD_SIZE,
) -> dict[str, Call]:
    q, k, v = (torch.randn(batch, n, heads, size, dtype=dtype).requires_grad_() for n in (q_len, k_len, k_len))
    out = attend(q, k, v)
    dout = torch.randn_like(out)
    return {
        "forward": partial(attend, q.detach(), k.detach(), v.detach()),
        "backward": lambda: torch.autograd.grad(out, (q, k, v), dout, retain_graph=True),
    }


def seconds(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def ours_under(mask: masks.Mask | None) -> Callable[..., Tensor]:
    return lambda q, k, v: spanattn.attention(q, k, v, mask)


def pytorchs(*qkv: Tensor, is_causal: bool) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


@cache
def bare_loop(instructions: str) -> Callable[[], int]:
    """A call of it returns its operations."""
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        level = f"-DSPANATTN_LEVEL={instructions} {PEAK_FLAGS[instructions]}"
        flags = f"-std=c++20 -O2 -ffp-contract=fast -fopenmp -shared -fPIC {level}".split()
        source = ROOT / "examples/multiply_adds.cpp"
        subprocess.run(["c++", *flags, "-I", ROOT / "src", "-I", ROOT / "include", source, "-o", file.name], check=True)
        function = ctypes.CDLL(file.name).multiply_add
    function.restype = ctypes.c_int64
    return partial(function, ctypes.c_int64(2_000_000 if instructions == "amx" else 20_000_000))


def time_peak() -> None:
    """A neighbour on a shared host only ever slows a turn, so each contender's fastest counts."""
    tokens, heads, threads, level = 4096, 4, torch.get_num_threads(), cpu_level()
    if level not in PEAK_FLAGS:
        raise SystemExit(f"the level is {level}; set SPANATTN_CPU_LEVEL to one of {', '.join(PEAK_FLAGS)}")
    print(f"GFLOP/s at {level} on {threads} threads: spanattn, PyTorch, their ratio, the peak, and our share of it")
    for dtype, is_causal in itertools.product((torch.float32, torch.bfloat16), (False, True)):
        loop = bare_loop("avx512" if level != "avx2" and dtype == torch.float32 else level)
        cells = heads * tokens * ((tokens + 1) / 2 if is_causal else tokens)
        attends = ours_under(masks.causal() if is_causal else None), partial(pytorchs, is_causal=is_causal)
        sides = [passes(tokens, tokens, heads, attend, dtype) for attend in attends]
        for name, products in (("forward", 2), ("backward", 5)):
            work = 2 * cells * products * HEAD_SIZE
            contenders = [*((side[name], work) for side in sides), (loop, loop())]
            turns = [[count / seconds(call) / 1e9 for call, count in contenders] for _ in range(TURNS)]
            own, theirs, peak = map(max, zip(*turns, strict=True))
            row = f"{dtype}{' causal' if is_causal else ''} {name}".removeprefix("torch.")
            print(f"{row:26}{own:7.0f}{theirs:7.0f}{own / theirs:7.2f}{peak:7.0f}{own / peak:7.1%}", flush=True)


def print_microseconds(row: str, *calls: Call, repeats: int) -> None:
    turns = [[min(seconds(call) for _ in range(repeats)) for call in calls] for _ in range(TURNS)]
    own, theirs = (1e6 * min(side) for side in zip(*turns, strict=True))
    print(f"{row.removeprefix('torch.'):44}{own:7.0f}{theirs:7.0f}{theirs / own:7.2f}", flush=True)


def time_decoding() -> None:
    """The caches lie head by head, as those of transformers do."""
    print(f"microseconds at {cpu_level()} on {torch.get_num_threads()} threads: spanattn, PyTorch, and their ratio")
    shapes = (1024, 12, 12, 64), (4096, 32, 32, 128), (4096, 32, 8, 128)
    for dtype, (keys, heads, key_heads, size) in itertools.product((torch.float32, torch.bfloat16), shapes):
        q = torch.randn(1, 1, heads, size, dtype=dtype)
        k, v = torch.randn(2, 1, key_heads, keys, size, dtype=dtype).transpose(2, 3)
        calls = partial(spanattn.attention, q, k, v), partial(pytorchs, q, k, v, is_causal=False)
        print_microseconds(f"{dtype} {keys} keys, {heads} and {key_heads} heads of {size}", *calls, repeats=50)


def time_short() -> None:
    print(f"microseconds at {cpu_level()} on {torch.get_num_threads()} threads: spanattn, PyTorch, and their ratio")
    shapes = (1, 16, 12, 64), (256, 16, 8, 64), (32, 24, 12, 32), (64, 49, 3, 32), (8, 128, 12, 64)
    attends = spanattn.attention, partial(pytorchs, is_causal=False)
    for batch, tokens, heads, size in shapes:
        own, theirs = (passes(tokens, tokens, heads, each, torch.float32, batch=batch, size=size) for each in attends)
        for name in own:
            row = f"float32 {batch} x {tokens} x {heads} x {size}, {name}"
            print_microseconds(row, own[name], theirs[name], repeats=10)


def time_threads() -> None:
    def seconds_on(threads: int, call: Call) -> float:
        torch.set_num_threads(threads)
        return seconds(call)

    for q_len, k_len, heads in ((4096, 4096, 4), (4096, 4096, 1), (1, 262144, 1)):
        for name, call in passes(q_len, k_len, heads).items():
            gain = statistics.median(seconds_on(1, call) / seconds_on(2, call) for _ in range(TURNS))
            print(f"{q_len} x {k_len} x {heads} heads, {name}: two threads are {gain:.2f} x one")


def time_neighborhood() -> None:
    tokens = 8190
    mask = masks.neighborhood(tokens, num_frames=21)
    density = int(mask.to_dense(tokens, tokens).count_nonzero()) / tokens**2
    dense = passes(tokens, tokens, 1)
    for name, call in passes(tokens, tokens, 1, ours_under(mask)).items():
        share = statistics.median(seconds(call) / seconds(dense[name]) for _ in range(TURNS))
        print(f"density {density:.3f}, {name}: {share / density:.2f} x dense time x density")


if __name__ == "__main__":
    timings = {
        "peak": time_peak,
        "decoding": time_decoding,
        "short": time_short,
        "neighborhood": time_neighborhood,
        "threads": time_threads,  # last: after any set_num_threads, PyTorch takes twice as long on short sequences
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(timings))
    for chosen in sorted(parser.parse_args().names, key=list(timings).index):
        timings[chosen]()
