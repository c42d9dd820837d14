"""6,000 random calls on every back end, each against float64."""

import random

import pytest
import torch

from random_call import RandomCall, RandomCallUnderFunction

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("error:spanattn falls back")]

CASES, CASES_A_TEST = 5000, 20
# Above the seeds of the smaller samples.
FIRST_SEED = 10_000


def check_seeds(seeds, target, *others, is_large=False, kind=RandomCall):
    failures = []
    for seed in seeds:
        torch.manual_seed(seed)
        try:
            kind(target, random.Random(seed), is_large).check(*others)
        except AssertionError as error:
            failures.append(f"seed {seed}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("first_seed", range(FIRST_SEED, FIRST_SEED + CASES, CASES_A_TEST))
def test_random_calls(targets_of_a_device, first_seed):
    check_seeds(range(first_seed, first_seed + CASES_A_TEST), *targets_of_a_device)


@pytest.mark.parametrize("first_seed", range(30_000, 31_000, CASES_A_TEST))
def test_random_calls_under_functions(targets_of_a_device, first_seed):
    check_seeds(range(first_seed, first_seed + CASES_A_TEST), *targets_of_a_device, kind=RandomCallUnderFunction)


@pytest.mark.gpu
@pytest.mark.parametrize("first_seed", range(20_000, 20_200, 10))
def test_large_random_calls(gpus_targets, first_seed):
    check_seeds(range(first_seed, first_seed + 10), *gpus_targets, is_large=True)
