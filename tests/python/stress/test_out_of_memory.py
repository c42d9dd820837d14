"""Real shortages of memory, at each stage of a call in turn. The next call, with the same mask, must work."""

import multiprocessing
import re
import resource
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import torch

from checks import assert_identical, differentiate
from mixed_mask import mixed_mask

pytestmark = pytest.mark.stress


@contextmanager
def with_only(device, spare_bytes):
    """The process may take only so much more memory. Other processes keep theirs."""
    if device == "cuda":
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + spare_bytes
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    else:
        limits = resource.getrlimit(resource.RLIMIT_AS)
        mapped = 1024 * int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)


def count_survived_shortages(target):
    tokens, heads = (4096, 32) if target.device == "cuda" else (1024, 8)
    q, k, v = target.inputs(1, tokens, tokens, heads, size=128)
    make_mask = mixed_mask(target.device, tokens)

    def both_passes(mask):
        return differentiate(lambda *qkv: target.attention(*qkv, mask, return_lse=True, deterministic=True), q, k, v, q)

    expected = both_passes(make_mask())
    for shortages in count():
        mask = make_mask().frozen()
        try:
            with with_only(target.device, (shortages + 1) * q.nbytes // 4):
                results = both_passes(mask)
        except (RuntimeError, MemoryError) as error:
            if not re.search("memory|alloc", repr(error), re.IGNORECASE):
                raise
        else:
            assert_identical(results, expected)
            return shortages
        assert_identical(both_passes(mask), expected)


def test_the_next_call_works(native, monkeypatch):
    # In a fresh process, whose allocators hold no spare memory and give back what is freed.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "16384")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        # The results alone are four times the size of q, and a step is a quarter of it.
        assert process.submit(count_survived_shortages, native).result() >= 12
