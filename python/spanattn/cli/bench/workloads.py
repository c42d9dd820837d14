"""The benchmark's rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import torch

from spanattn.cli.bench import scores, stored
from spanattn.cli.bench.patterns import BLOCK, Additive, Band, Blocks, Listed, Packing, Pattern, Ragged, Shape
from spanattn.cli.bench.problem import Problem, Unit

PatternMaker = Callable[[Shape, torch.device], Pattern]

WAN_480P = Shape(1, 32760, 32760, 12, 12)
WAN_720P = Shape(1, 75600, 75600, 40, 40)
_CPU_TOKENS = 2048
_DOCUMENTS = [64 + (37 * i * i + 101 * i) % 1409 for i in range(96)]
_LONG_DOCUMENTS = [30000, 900, 4700, 21000, 12000, 7000]


def full(shape: Shape, device: torch.device) -> Band:
    return Band(shape.queries, shape.keys)


def causal(shape: Shape, device: torch.device) -> Band:
    return Band(shape.queries, shape.keys, causal=True)


def window(shape: Shape, device: torch.device) -> Band:
    return Band(shape.queries, shape.keys, causal=True, window=min(1024, shape.keys // 4))


def cache(shape: Shape, device: torch.device, is_causal: bool = False) -> Band:
    lengths = torch.full((shape.batch,), shape.keys, dtype=torch.int32, device=device)
    return Band(shape.queries, shape.keys, is_causal, cache_lengths=lengths)


def mixed_lengths(shape: Shape, device: torch.device) -> Ragged:
    """Spread geometrically from a thousandth of the keys to all of them, in no order."""
    lengths = shape.keys * torch.logspace(-3, 0, shape.batch, dtype=torch.float64)
    return Ragged(lengths[torch.randperm(shape.batch)].round().to(device, torch.int32))


def packed(q_lens: Sequence[int], k_lens: Sequence[int], is_causal: bool, shape: Shape, device: torch.device) -> Band:
    """The lengths shrink with the shape."""
    offsets = [
        [end * total // sum(lengths) for end in accumulate(lengths, initial=0)]
        for lengths, total in ((q_lens, shape.queries), (k_lens, shape.keys))
    ]
    q_offsets, k_offsets = (torch.tensor(side, dtype=torch.int32, device=device) for side in offsets)
    longest_q, longest_k = (max(end - begin for begin, end in pairwise(side)) for side in offsets)
    return Band(shape.queries, shape.keys, is_causal, packing=Packing(q_offsets, k_offsets, longest_q, longest_k))


def neighborhood(shape: Shape, device: torch.device, coefficient: list[float] | None = None) -> Blocks:
    frames = max(3, min(21, shape.queries // (3 * BLOCK)))  # shorter frames would leave nothing to hide
    keep = torch.ops.spanattn.neighborhood(shape.queries, frames, coefficient, 1.0)
    return Blocks(keep.to(device, torch.bool).reshape(1, *keep.shape[-2:]))


def top_k(shape: Shape, device: torch.device) -> Blocks:
    """51 random blocks of every 256, drawn for each row of each head."""
    rows, columns = -(-shape.queries // BLOCK), -(-shape.keys // BLOCK)
    order = torch.rand(shape.heads, rows, columns, device=device).argsort(-1)
    return Blocks(order < max(1, columns * 51 // 256))


def listed(shape: Shape, device: torch.device) -> Listed:
    """2,048 random keys for each query, or a quarter of them."""
    draws = torch.rand(shape.batch, shape.queries, 1, shape.keys, device=device)
    return Listed(draws.topk(max(1, min(2048, shape.keys // 4))).indices.int())


def halves_and_quarters(shape: Shape, device: torch.device) -> Additive:
    """Even batch rows hold two sequences of equal length; odd ones use the first quarter of the keys."""
    query, key = torch.arange(shape.queries, device=device)[:, None], torch.arange(shape.keys, device=device)
    values = torch.zeros(shape.batch, 1, shape.queries, shape.keys, dtype=torch.bfloat16, device=device)
    lowest = torch.finfo(values.dtype).min
    values[0::2].masked_fill_((query < shape.queries // 2) != (key < shape.keys // 2), lowest)
    values[1::2].masked_fill_(key >= shape.keys // 4, lowest)
    return Additive(values)


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    pattern: PatternMaker = full
    passes: tuple[str, ...] = ("fwd", "bwd")
    dtype: torch.dtype = torch.bfloat16
    dropout_p: float = 0.0
    deterministic: bool = False
    replans: bool = False
    chunks: int = 1
    is_latent: bool = False  # v is a view of k
    store: Callable[[torch.Tensor, torch.Tensor], stored.Stored] | None = None
    unit: Unit | None = None
    reshape_scores: scores.Scores | None = None

    def build(self, device: torch.device, backward: bool = False) -> Problem:
        torch.manual_seed(0)
        shape = self.shape
        normal = partial(torch.randn, dtype=self.dtype, device=device, requires_grad=backward)
        q = normal(shape.batch, shape.queries, shape.heads, shape.head_size)
        k = normal(shape.batch, shape.keys, shape.kv_heads, shape.head_size)
        v = k[..., : shape.value_size] if self.is_latent else normal(*k.shape[:3], shape.value_size)
        problem = Problem(
            q,
            k,
            v,
            self.pattern(shape, device),
            backward=backward,
            dropout_p=self.dropout_p,
            deterministic=self.deterministic,
            replans=self.replans,
            chunks=self.chunks,
            stored=None if self.store is None else self.store(k, v),
            unit=self.unit,
        )
        if self.reshape_scores is None:
            return problem
        q, k = q.clone(), k.clone()
        self.reshape_scores(q, k)
        return replace(problem, q=q, k=k, unit_normal=problem, eight_bit_tolerance=math.inf)


def shrunk(shape: Shape) -> Shape:
    """A shape of the same kind that a CPU serves in a fraction of a second."""
    divisor = -(-max(shape.queries, shape.keys) // _CPU_TOKENS)
    return replace(
        shape,
        batch=min(shape.batch, 2),
        queries=max(1, shape.queries // divisor),
        keys=max(1, shape.keys // divisor),
        heads=2,
        kv_heads=2 if shape.kv_heads == shape.heads else 1,
    )


def workloads(device: torch.device) -> list[Workload]:
    small_call = Workload("small-call", Shape(2, 256, 256, 8, 8, 32, 32), causal, ("fwd",), unit="µs")
    if device.type == "cuda":
        return [*_gpu_workloads(), small_call]
    return [*_cpu_workloads(), *(replace(w, shape=shrunk(w.shape)) for w in _gpu_workloads()), small_call]


def parallel_workloads(device: torch.device, tokens: int | None = None) -> list[Workload]:
    shape = WAN_720P if device.type == "cuda" else shrunk(WAN_720P)
    shape = replace(shape, queries=tokens or shape.queries, keys=tokens or shape.keys)
    patterns: dict[str, PatternMaker] = {
        "full": full,
        "causal": causal,
        "long-docs": partial(packed, _LONG_DOCUMENTS, _LONG_DOCUMENTS, True),
        "short-docs": partial(packed, _DOCUMENTS, _DOCUMENTS, True),
        "window": window,
        "nbhd": neighborhood,
    }
    return [Workload(f"cp-{name}", shape, pattern) for name, pattern in patterns.items()]


def _cpu_workloads() -> Iterator[Workload]:
    for label, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        for suffix, pattern in (("", full), ("-causal", causal)):
            yield Workload(f"cpu-{label}{suffix}", Shape(1, 4096, 4096, 4, 4), pattern, dtype=dtype)


def _gpu_workloads() -> Iterator[Workload]:
    forward = ("fwd",)
    yield Workload("wan-480p", WAN_480P)
    yield Workload("wan-720p", WAN_720P, passes=forward)
    yield Workload("wan-cross", replace(WAN_480P, keys=512), passes=forward)
    yield Workload("cogvideo", Shape(1, 17776, 17776, 48, 48, 64, 64), passes=forward)
    yield Workload("nbhd-480p", WAN_480P, neighborhood)
    yield Workload("nbhd-720p", WAN_720P, neighborhood, forward)
    yield Workload("top-k", Shape(1, 32768, 32768, 12, 12), top_k, forward, replans=True)
    yield Workload("ring-4", WAN_480P, passes=forward, chunks=4)
    q_lens, k_lens = (3345, 5611), (5210, 6950)
    for suffix, pattern in (("", full), ("-causal", causal)):
        for size in (128, 192):
            yield Workload(f"mha{size}-4k{suffix}", Shape(2, 4096, 4096, 128, 128, size), pattern)
            yield Workload(f"gqa{size}-8k{suffix}", Shape(2, 8192, 8192, 32, 4, size), pattern)
            yield Workload(
                f"varlen{size}{suffix}",
                Shape(1, sum(q_lens), sum(k_lens), 128, 128, size),
                partial(packed, q_lens, k_lens, pattern is causal),
                replans=True,
            )
    tokens = sum(_DOCUMENTS)
    yield Workload(
        "packed-docs", Shape(1, tokens, tokens, 32, 8), partial(packed, _DOCUMENTS, _DOCUMENTS, True), replans=True
    )
    tiny = [16] * 1024
    yield Workload("tiny-docs", Shape(1, 16384, 16384, 16, 16, 64, 64), partial(packed, tiny, tiny, True), replans=True)
    yield Workload("d64-causal", Shape(4, 4096, 4096, 32, 32, 64, 64), causal)
    yield Workload("d96-causal", Shape(4, 4096, 4096, 32, 32, 96, 96), causal)
    yield Workload("d256-causal", Shape(2, 8192, 8192, 16, 16, 256, 256), causal)
    yield Workload("mqa-8k-causal", Shape(1, 8192, 8192, 8, 1), causal)  # one of eight ranks of Llama 70B
    yield Workload("float32-4k", Shape(2, 4096, 4096, 16, 16), dtype=torch.float32)
    yield Workload("window-1k", Shape(1, 32768, 32768, 32, 32), window)
    yield Workload("dropout", Shape(4, 4096, 4096, 32, 32), causal, dropout_p=0.1)
    yield Workload("deterministic", Shape(2, 8192, 8192, 32, 32), causal, ("bwd",), deterministic=True)
    yield Workload("custom-mask", Shape(4, 4096, 4096, 16, 16), halves_and_quarters, replans=True)
    decode = Workload("decode-batch", Shape(32, 1, 8192, 32, 8), cache, forward, replans=True, unit="GB/s")
    causal_cache = partial(cache, is_causal=True)
    yield decode
    yield replace(decode, name="decode-long", shape=Shape(1, 1, 131072, 32, 8))
    yield replace(decode, name="decode-paged", store=partial(stored.in_pages, 16))
    yield replace(decode, name="decode-mixed", shape=replace(decode.shape, keys=100_000), pattern=mixed_lengths)
    yield replace(decode, name="decode-4", shape=replace(decode.shape, queries=4), pattern=causal_cache)
    yield Workload(
        "prefill-paged",
        Shape(1, 2048, 32768, 32, 8),
        causal_cache,
        forward,
        replans=True,
        store=partial(stored.in_pages, 16),
    )
    yield replace(decode, name="decode-fp8", store=stored.in_e4m3)
    yield from _latent_workloads()
    yield from _score_workloads()


def _latent_workloads() -> Iterator[Workload]:
    latent = partial(Workload, passes=("fwd",), replans=True, is_latent=True)
    shape, paged = Shape(128, 2, 8192, 128, 1, 576, 512), partial(stored.in_pages, 64)
    yield latent("latent-memory", replace(shape, queries=1, heads=16), cache, store=paged, unit="GB/s")
    yield latent("latent-products", shape, partial(cache, is_causal=True), store=paged)
    yield latent("listed-prefill", replace(shape, batch=1, queries=4096, keys=32768), listed)
    yield latent("listed-decode", shape, listed, store=stored.in_flash_mla_bytes)
    yield Workload("listed-gqa", Shape(1, 4096, 32768, 64, 4), listed, replans=True)
    yield Workload("d512-causal", Shape(1, 8192, 8192, 16, 2, 512, 512), causal, ("fwd",))


def _score_workloads() -> Iterator[Workload]:
    kinds: dict[str, scores.Scores] = {
        "x20": partial(scores.spread, 20),
        "x40": partial(scores.spread, 40),
        "x40-few-heads": partial(scores.spread, 40, one_head_in=8),
        "sink": partial(scores.one_key_higher, 200, 100),
        "own-key": partial(scores.own_key_higher, 100),
        "rise-100": partial(scores.rising, 100),
        "rise-1000": partial(scores.rising, 1000),
        "near-8000": partial(scores.shifted, 8000),
        "fp16-x15": partial(scores.spread, 15),
        "fp16-x40": partial(scores.spread, 40),
    }
    shape = Shape(1, 8192, 8192, 32, 32)
    for name, kind in kinds.items():
        dtype = torch.float16 if name.startswith("fp16") else torch.bfloat16
        for suffix, pattern in (("", full), ("-causal", causal)):
            yield Workload(f"scores-{name}{suffix}", shape, pattern, ("fwd",), dtype, reshape_scores=kind)
