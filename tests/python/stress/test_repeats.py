"""1,000 repeats have the same bits, while other work takes the memory's bandwidth and moves every address."""

import math
import random
from collections import deque

import pytest
import torch

from checks import differentiate
from mixed_mask import mixed_mask
from spanattn import masks

pytestmark = pytest.mark.stress

REPEATS = 1000
# Head sizes, a kind of mask, and options.
CALLS = {
    "dense": ((128, 128), "none", {}),
    "dense_ordered": ((128, 128), "none", {"deterministic": True}),
    "mixed_ordered": ((128, 128), "mixed", {"deterministic": True}),
    "causal_64": ((64, 64), "causal", {}),
    "causal_96": ((96, 96), "causal", {}),
    "dropout_64": ((64, 64), "causal", {"dropout_p": 0.1}),
    "dropout_ordered": ((128, 128), "causal", {"deterministic": True, "dropout_p": 0.1}),
    "causal_192_ordered": ((192, 128), "causal", {"deterministic": True}),
    "mixed_256": ((256, 256), "mixed", {}),
    "options_ordered": ((64, 64), "mixed", {"deterministic": True, "softcap": 9.0, "dropout_p": 0.1}),
}


class Pressure:
    """Each push frees old blocks of NaN and takes new ones. On a GPU, another stream also sweeps through L2."""

    def __init__(self, device, block_bytes):
        self._device, self._block_bytes = device, block_bytes
        self._rng, self._blocks = random.Random(0), deque(maxlen=8)
        if device == "cuda":
            self._swept, self._stream = torch.zeros(1 << 25, device=device), torch.cuda.Stream()
            self._swept.record_stream(self._stream)

    def push(self):
        self._blocks.append(torch.full((self._rng.randint(1, self._block_bytes // 2),), math.nan, device=self._device))
        if self._device == "cuda":
            self._stream.wait_stream(torch.cuda.current_stream())  # so that it meets the next call
            with torch.cuda.stream(self._stream):
                for _ in range(self._rng.randint(0, 4)):
                    self._swept.neg_()


def assert_all_repeats_equal(target, tokens, heads, sizes, mask_kind, options):
    q, k, v = target.inputs(1, tokens, tokens, heads, heads // 2, *sizes, torch.bfloat16)
    dout, pressure = target.randn(1, tokens, heads, sizes[1], dtype=q.dtype), Pressure(target.device, q.nbytes)
    make_mask = {"none": lambda: None, "causal": masks.causal, "mixed": mixed_mask(target.device, tokens)}[mask_kind]
    is_dq_ordered = options.get("deterministic") or target.device == "cpu"
    names = ["out", "lse", "dk", "dv", "dq"]
    generator = torch.cuda.default_generators[q.device.index] if q.is_cuda else torch.default_generator

    def repeat():
        generator.manual_seed(0)
        mask = make_mask()
        results = differentiate(lambda *qkv: target.attention(*qkv, mask, return_lse=True, **options), q, k, v, dout)
        return [getattr(results, name) for name in names]

    def differs(name, got, expected):
        if name != "dq" or is_dq_ordered:
            return (got.view(torch.int16) != expected.view(torch.int16)).any()
        allowed = torch.finfo(got.dtype).eps * expected.abs() + 1e-5 * expected.abs().max()
        return ~((got - expected).abs() <= allowed).all()

    first = repeat()
    assert not any(result.isnan().any() for result in first)
    # Counted on the device, so that no wait lets it drain between repeats.
    changes = torch.zeros(len(names), dtype=torch.int64, device=target.device)
    for _ in range(REPEATS):
        pressure.push()
        changes += torch.stack([differs(*each) for each in zip(names, repeat(), first, strict=True)])
    assert dict(zip(names, changes.tolist(), strict=True)) == dict.fromkeys(names, 0)


@pytest.mark.parametrize("name", CALLS)
def test_kernels(native, name):
    # On a GPU, long enough for clusters, and more than one wave of blocks.
    tokens, heads = (2100, 10) if native.device == "cuda" else (300, 2)
    assert_all_repeats_equal(native, tokens, heads, *CALLS[name])


@pytest.mark.gpu
def test_enough_waves_for_a_list_of_jobs(gpu):
    assert_all_repeats_equal(gpu, 2100, 80, *CALLS["mixed_ordered"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal_64", "mixed_ordered"])
def test_passes_beside_the_backward_kernel(gpu, name):
    assert_all_repeats_equal(gpu, 1100, 240, *CALLS[name][:2], {})


def test_portable(portable):
    assert_all_repeats_equal(portable, 200, 2, (64, 64), "causal", {"deterministic": True})
