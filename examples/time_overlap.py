"""Shows on one GPU how attention runs beside a transfer. A stand-in kernel holds multiprocessors, as NCCL's does.

    python examples/time_overlap.py

The stand-in lasts half as long as the attention alone, so without any overlap a row would show 1.50.
"""

from collections.abc import Callable
from functools import partial

import torch
import triton
from triton.language.extra.cuda import globaltimer

from spanattn._runtime import passes
from spanattn._runtime.options import DEFAULT_OPTIONS
from spanattn._runtime.parts import call_on, place_whole
from spanattn._runtime.results import Wanted
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.masks._geometry import Extent, Part

METHOD = Method(turns=3, turn_ms=60)
QUERIES, KEYS, HEADS, SIZE = 9450, 18900, 40, 128  # a step of a ring of 8 over Wan's 720p tokens
# The multiprocessors that the stand-in holds, and those that attention leaves free.
CASES = [(0, 0), (0, 4), (4, 4), (4, 0), (32, 4), (32, 0)]


@triton.jit  # type: ignore[untyped-decorator]
def hold(nanoseconds: int) -> None:
    """Any block keeps an attention block off its multiprocessor, because that one needs all the registers."""
    start = globaltimer()
    while globaltimer() - start < nanoseconds:
        pass


def beside(attend: Callable[[], object], held: int, ms: float, stream: torch.cuda.Stream) -> None:
    """The transfer starts first, as in a ring."""
    current = torch.cuda.current_stream()
    stream.wait_stream(current)
    if held:
        with torch.cuda.stream(stream):
            hold[(held,)](int(ms * 1e6), num_warps=32)
    attend()
    current.wait_stream(stream)


def main() -> None:
    device, stream = torch.device("cuda"), torch.cuda.Stream(priority=-1)
    q, k, v = (torch.randn(1, n, HEADS, SIZE, device=device, dtype=torch.bfloat16) for n in (QUERIES, KEYS, KEYS))
    whole = Extent.of(q, k)
    call = call_on(Part.all_of(whole), q, k, v, place_whole(None, whole, q, k, v, DEFAULT_OPTIONS), DEFAULT_OPTIONS)
    results = passes.forward(call, Wanted(lse=True, lse_parts=True))
    runs: dict[str, Callable[..., object]] = {
        "forward": partial(passes.forward, call, Wanted(lse=True)),
        "backward": partial(passes.backward, call, results, torch.randn_like(q)),
    }
    print(f"{'held, spare':12}{'alone, ms':>10}" + "".join(f"{case!s:>9}" for case in CASES[1:]))
    for name, run in runs.items():
        run()
        alone = Stopwatch(run, device, METHOD)
        alone.take_turn()
        stopwatches = {}
        for held, spare in CASES:
            step = partial(beside, partial(run, spare_processors=spare), held, alone.median_ms() / 2, stream)
            step()
            stopwatches[f"{held} {spare}"] = Stopwatch(step, device, METHOD)
        for case in shuffled_turns(list(stopwatches), METHOD):
            stopwatches[case].take_turn()
        first, *others = (stopwatch.median_ms() for stopwatch in stopwatches.values())
        print(f"{name:12}{first:10.2f}" + "".join(f"{ms / first:9.2f}" for ms in others), flush=True)


if __name__ == "__main__":
    main()
