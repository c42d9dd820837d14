"""One attention call that every contender is asked to make."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from spanattn._runtime.options import Precision
from spanattn.cli.bench.patterns import Pattern, Ragged, Shape
from spanattn.cli.bench.stored import Stored, is_latent
from spanattn.masks import Mask

Unit = Literal["TFLOP/s", "GFLOP/s", "GB/s", "µs"]


@dataclass(frozen=True)
class Problem:
    q: Tensor  # [batch, tokens, heads, head size], as are k and v
    k: Tensor
    v: Tensor
    pattern: Pattern
    backward: bool = False
    scale: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    backend: str | None = None  # of spanattn
    precision: Precision = "full"  # with "8bit", spanattn is timed in both
    replans: bool = False  # the mask is built inside every timed call
    chunks: int = 1  # of the keys, which then have no mask
    stored: Stored | None = None
    unit: Unit | None = None  # where it is not operations a second
    check_all_rows: bool = False  # if they are few enough
    eight_bit_tolerance: float = 0.048  # what is promised on unit-normal inputs
    unit_normal: "Problem | None" = None  # the same call on noise, on which spanattn is timed too

    @property
    def shape(self) -> Shape:
        batch, queries, heads, head_size = self.q.shape
        _, keys, kv_heads, value_size = self.v.shape
        return Shape(batch, queries, keys, heads, kv_heads, head_size, value_size)

    def frozen_mask(self) -> Mask | None:
        """As a model's layers would share it: planned by the first call."""
        mask = self.pattern.mask()
        return None if mask is None else mask.frozen()

    def key_chunks(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        return self.k.chunk(self.chunks, 1), self.v.chunk(self.chunks, 1)

    def cache_bytes(self) -> int:
        """Of the keys and values in use."""
        keys = int(self.pattern.lengths.sum()) if isinstance(self.pattern, Ragged) else self.k.shape[:2].numel()
        cache = self.stored or self
        return keys * (cache.k[0, 0].nbytes + (0 if is_latent(cache.k, cache.v) else cache.v[0, 0].nbytes))

    def operations(self) -> int:
        shape = self.shape
        key_products, value_products = (3, 2) if self.backward else (1, 1)
        return 2 * self.pattern.cells(shape) * (key_products * shape.head_size + value_products * shape.value_size)


@dataclass(frozen=True)
class Contender:
    """Only `call` is timed: switching kernels and rearranging the output are not a contender's work."""

    call: Callable[[], Tensor]
    arrange: Callable[[Tensor], Tensor] = lambda out: out  # views the output as [batch, tokens, heads, value size]
    context: Callable[[], AbstractContextManager[object]] = nullcontext


class Unsupported(Exception):
    """A peer has no way to serve a problem."""
