"""Sustained timing. A card's clock follows its power draw, so a short timing inherits the last kernel's clock."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Method:
    turns: int = 3
    turn_ms: int = 200

    def __str__(self) -> str:
        return (
            f"median of {self.turns} shuffled turn{'s' if self.turns > 1 else ''}, "
            f"each {self.turn_ms} ms untimed and then {self.turn_ms} ms timed"
        )


class Stopwatch:
    """Takes one contender's turns. Its call must have run before, so that nothing is left to compile or plan."""

    def __init__(self, call: Callable[[], object], device: torch.device, method: Method) -> None:
        self._call, self._device, self._turn_ms = call, device, method.turn_ms
        self._estimate = self._ms_a_call(1)
        if (calls := int(self._turn_ms / 10 / self._estimate)) > 1:  # a lone short call is mostly launch latency
            self._estimate = self._ms_a_call(calls)
        self._times: list[float] = []

    def take_turn(self) -> None:
        if untimed_calls := round(self._turn_ms / self._estimate):
            self._estimate = self._ms_a_call(untimed_calls)
        self._times.append(self._ms_a_call(max(1, round(self._turn_ms / self._estimate))))

    def median_ms(self) -> float:
        return statistics.median(self._times)

    def _ms_a_call(self, calls: int) -> float:
        if self._device.type != "cuda":
            began = time.perf_counter()
            self._repeat(calls)
            return (time.perf_counter() - began) * 1e3 / calls
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        began = time.perf_counter()
        start.record()
        self._repeat(calls)
        host_ms = (time.perf_counter() - began) * 1e3
        end.record()
        end.synchronize()
        # A call that launches nothing can leave the two events at one tick.
        return max(float(start.elapsed_time(end)), host_ms) / calls

    def _repeat(self, calls: int) -> None:
        for _ in range(calls):
            self._call()


def shuffled_turns(names: list[str], method: Method) -> list[str]:
    return [name for _ in range(method.turns) for name in random.sample(names, len(names))]
