"""A seeded sample of calls with any shape, mask and options. test_gpu_backward.py has a far larger one."""

import random

import pytest

from random_call import RandomCall


@pytest.mark.parametrize("seed", range(3))
def test_a_seeded_sample_of_calls(cpu, seed):
    rng = random.Random(seed)
    for _ in range(8):
        RandomCall(cpu, rng).check()
