"""Times the compatibility modules beside the native call.

    python examples/time_compat.py [overhead] [workloads]

overhead   microseconds a small call, against the native call that builds the same mask
workloads  rows of `spanattn bench`, through a compatibility module and natively

Without a GPU everything is scaled down.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import spanattn
from spanattn import masks
from spanattn.cli.bench.patterns import BLOCK, Additive, Band, Blocks, Listed, Ragged, Shape
from spanattn.cli.bench.peers.external import magi_slices
from spanattn.cli.bench.problem import Problem
from spanattn.cli.bench.timing import Method, Stopwatch, shuffled_turns
from spanattn.cli.bench.workloads import Workload, causal, neighborhood, packed, workloads
from spanattn.cli.common import chosen_device, device_name, positive_int
from spanattn.compat import colossalai, diffusers, flash_attn, flash_attn_interface, flash_mla, lightx2v, magi, sdpa
from spanattn.compat.transformers import attention_forward

Call = Callable[[], Any]
colo_attention: Callable[..., Tensor] = colossalai.ColoAttention.attention

# Which surfaces each of the benchmark's rows goes through.
ROWS = {
    "wan-480p": ("lightx2v", "sdpa"),
    "wan-cross": ("diffusers",),
    "nbhd-480p": ("lightx2v neighborhood", "magi"),
    "top-k": ("lightx2v sparse",),
    "gqa128-8k-causal": ("flash_attn_interface", "transformers"),
    "varlen128-causal": ("flash_mla",),
    "packed-docs": ("flash_attn varlen",),
    "custom-mask": ("colossalai",),
}
BACKWARD_ROWS = ("varlen128-causal", "packed-docs")


def neighborhood_backend(problem: Problem) -> lightx2v.OriginalNbhdAttnWeight:
    """With as many frames as the benchmark's mask has: 21, or fewer when it is scaled down."""
    backend = lightx2v.OriginalNbhdAttnWeight()
    backend.attnmap_frame_num = max(3, min(21, problem.shape.queries // (3 * BLOCK)))
    return backend


def surfaces(problem: Problem) -> Iterator[tuple[str, Call, Call]]:
    """Each surface that can make the problem's call, and the native call with the same mask and results."""
    batched = (problem.q, problem.k, problem.v)
    flat, heads_first = [t.squeeze(0) for t in batched], [t.transpose(1, 2) for t in batched]
    pattern = problem.pattern
    assert not isinstance(pattern, Ragged)

    def native(return_lse: Any = False) -> Any:
        return spanattn.attention(*batched, pattern.mask(), return_lse=return_lse)

    with_lse = partial(native, True)
    if isinstance(pattern, Additive):
        yield "colossalai", partial(colo_attention, *heads_first, pattern.values), native
    elif isinstance(pattern, Blocks):
        yield "lightx2v sparse", partial(lightx2v.SparseOperator(), *flat, pattern.keep), native
        if len(pattern.keep) == 1:
            yield "lightx2v neighborhood", partial(neighborhood_backend(problem).apply, *flat), native
            slices = list(magi_slices(problem).values())
            as_spans = partial(spanattn.attention, *flat, return_lse=True)
            yield "magi", partial(magi.flex_flash_attn_func, *flat, *slices), lambda: as_spans(masks.spans(*slices))
    elif isinstance(pattern, Listed):
        yield "magi", partial(magi.flex_flash_attn_func, *flat, index_attn_indices=pattern.chosen[0]), with_lse
    elif pattern.packing:
        arguments = (*flat, pattern.packing.q_offsets, pattern.packing.k_offsets, None, None)
        table: list[tuple[str, Callable[..., Any], Call]] = [
            ("flash_attn varlen", flash_attn.flash_attn_varlen_func, native),
            ("flash_attn_interface varlen", flash_attn_interface.flash_attn_varlen_func, native),
            ("flash_mla", flash_mla.flash_attn_varlen_func, with_lse),
        ]
        for name, function, baseline in table:
            yield name, partial(function, *arguments, causal=pattern.causal), baseline
    else:
        yield from _unpacked_surfaces(batched, heads_first, pattern, native, with_lse)


def _unpacked_surfaces(
    batched: tuple[Tensor, ...], heads_first: list[Tensor], band: Band, native: Call, with_lse: Call
) -> Iterator[tuple[str, Call, Call]]:
    flag, torch_flags = {"causal": band.causal}, {"is_causal": band.causal, "enable_gqa": True}
    kind = colossalai.AttnMaskType["CAUSAL" if band.causal else "CUSTOM"]
    table: list[tuple[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = [
        ("flash_attn", flash_attn.flash_attn_func, batched, flag),
        ("flash_attn with lse", flash_attn.flash_attn_func, batched, {**flag, "return_attn_probs": True}),
        ("flash_attn_interface", flash_attn_interface.flash_attn_func, batched, flag),
        ("colossalai", colo_attention, (*heads_first, None, kind), {}),
        ("lightx2v", lightx2v.DenseAttnWeight().apply, batched, flag),
        ("lightx2v padded", lightx2v.PaddedAttnWeight().apply, batched, flag),
        ("sdpa", sdpa.scaled_dot_product_attention, (*heads_first,), torch_flags),
        ("transformers", attention_forward, (nn.Identity(), *heads_first, None), {"is_causal": band.causal}),
        ("diffusers", diffusers.attention_backend, batched, torch_flags),
    ]
    for name, function, arguments, keywords in table:
        yield name, partial(function, *arguments, **keywords), with_lse if name.endswith("lse") else native


def median_ms(calls: dict[str, Call], device: torch.device, method: Method) -> dict[str, float]:
    for call in calls.values():
        call()
    watches = {name: Stopwatch(call, device, method) for name, call in calls.items()}
    for name in shuffled_turns(list(calls), method):
        watches[name].take_turn()
    return {name: watch.median_ms() for name, watch in watches.items()}


def backward_of(call: Call, problem: Problem) -> Call:
    results = call()
    out = results[0] if isinstance(results, tuple) else results
    return partial(torch.autograd.grad, out, (problem.q, problem.k, problem.v), torch.randn_like(out), True)


@torch.no_grad()
def time_overhead(device: torch.device, method: Method) -> None:
    print(f"\n{'µs a call':<30}{'compat':>9}{'native':>9}{'extra':>9}")
    small = Shape(1, 256, 256, 8, 8, 32, 32)
    for pattern in (causal, partial(packed, (1, 2), (1, 2), True), neighborhood):
        for name, call, native in surfaces(Workload("small", small, pattern).build(device)):
            # Short turns, because these calls are bound by the host and do not heat the card.
            times = median_ms({"compat": call, "native": native}, device, Method(5, max(1, method.turn_ms // 10)))
            ours, base = times["compat"] * 1e3, times["native"] * 1e3
            print(f"{name:<30}{ours:9.1f}{base:9.1f}{ours - base:+9.1f}", flush=True)


def time_workloads(device: torch.device, method: Method) -> None:
    print(f"\n{'TFLOP/s':<46}{'compat':>9}{'native':>9}{'ratio':>9}")
    for workload in (workload for workload in workloads(device) if workload.name in ROWS):
        for is_backward in (False, True)[: 1 + (workload.name in BACKWARD_ROWS)]:
            problem = workload.build(device, is_backward)
            chosen = [entry for entry in surfaces(problem) if entry[0] in ROWS[workload.name]]
            calls = {name: call for name, call, _ in chosen} | {"native": chosen[0][2]}
            if is_backward:
                calls = {name: backward_of(call, problem) for name, call in calls.items()}
            speeds = {name: problem.operations() / ms / 1e9 for name, ms in median_ms(calls, device, method).items()}
            base = speeds.pop("native")
            for name, speed in speeds.items():
                row = f"{workload.name} {'bwd' if is_backward else 'fwd'}, {name}"
                print(f"{row:<46}{speed:9.4g}{base:9.4g}{speed / base:9.3f}", flush=True)


def main() -> None:
    parts = {"overhead": time_overhead, "workloads": time_workloads}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: both")
    parser.add_argument("--turn-ms", type=positive_int, default=100, help="default: 100")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}; choose among {', '.join(parts)}")
    device, method = chosen_device(None), Method(turn_ms=arguments.turn_ms)
    print(f"{device_name(device)}, torch {torch.__version__}, bfloat16")
    for name in arguments.parts or parts:
        parts[name](device, method)


if __name__ == "__main__":
    main()
