"""What the benchmark finds."""

import math
from dataclasses import dataclass, field
from typing import Literal

from spanattn.cli.bench.problem import Unit

OURS = "spanattn"
EIGHT_BITS = "8bit"  # our approximate call, which is timed beside the exact one


@dataclass
class Outcome:
    """One contender on one row. Only an outcome that is "ok" has a time."""

    status: Literal["ok", "wrong", "failed", "unsupported"]
    in_pytorch: bool = False
    error: float | None = None
    ms: float | None = None
    speed: float | None = None  # in the row's unit
    note: str = ""

    @staticmethod
    def checked(error: float, tolerance: float) -> "Outcome":
        if not math.isfinite(error):
            return Outcome("wrong", note="its result holds NaN or infinity")
        if error > tolerance:
            return Outcome("wrong", error=error, note=f"its error is {error:.1e}, above {tolerance:.1e}")
        return Outcome("ok", error=error)

    @staticmethod
    def failed(exception: Exception) -> "Outcome":
        return Outcome("failed", note=f"{type(exception).__name__}: {' '.join(str(exception).split())[:400]}")


@dataclass
class Race:
    name: str
    direction: str
    shape: str = ""
    dtype: str = ""
    unit: Unit = "TFLOP/s"
    backend: str = ""
    checked_rows: Literal["all", "sampled"] = "sampled"
    extra_memory: float | None = None  # forward's peak beyond its output, as a share of the inputs' bytes
    unit_normal_ms: float | None = None  # spanattn's time for the same call on noise
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @property
    def ours(self) -> Outcome:
        return self.outcomes[OURS]

    @property
    def passed(self) -> bool:
        return self.ours.status == "ok" and self.eight_bits.status in ("ok", "unsupported")

    @property
    def eight_bits(self) -> Outcome:
        return self.outcomes.get(EIGHT_BITS, Outcome("unsupported"))

    @property
    def eight_bit_gain(self) -> float | None:
        return self.ours.ms / self.eight_bits.ms if self.ours.ms and self.eight_bits.ms else None

    @property
    def label(self) -> str:
        return self.name if self.direction == "fwd" else f"{self.name} {self.direction}"

    @property
    def times_unit_normal(self) -> float | None:
        return self.ours.ms / self.unit_normal_ms if self.ours.ms and self.unit_normal_ms else None

    def best_peer(self, pytorch_only: bool = False) -> tuple[str, float] | None:
        """The fastest peer, and how many times as fast as it spanattn is."""
        times = [
            (outcome.ms, name)
            for name, outcome in self.outcomes.items()
            if name not in (OURS, EIGHT_BITS) and outcome.ms and (outcome.in_pytorch or not pytorch_only)
        ]
        if not times or not self.ours.ms:
            return None
        ms, name = min(times)
        return name, ms / self.ours.ms


@dataclass
class Planning:
    name: str
    ours: Outcome  # its time is the planner's; its error is that of the attention that used the plan
    shape: str = ""
    backend: str = ""
    plan_bytes: int = 0
    spans: int | None = None
    attention_ms: float | None = None

    @property
    def passed(self) -> bool:
        return self.ours.status == "ok"

    @property
    def label(self) -> str:
        return self.name

    @property
    def share_of_attention(self) -> float | None:
        return self.ours.ms / self.attention_ms if self.ours.ms and self.attention_ms else None
