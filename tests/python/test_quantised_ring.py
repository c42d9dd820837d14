"""`ContextParallel` under `precision="8bit"`. On the CPU, parcels of unchanged K and V stand for quantised ones."""

from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import reference
from checks import with_nan
from parallel_cases import CASES, TOKENS, cases, inputs
from spanattn._runtime import passes
from spanattn._runtime.key_sources import CONTIGUOUS, Quantised
from spanattn.distributed import ContextParallel, _context, _quantised_team, _ulysses
from worlds import World


@pytest.fixture(scope="module")
def worlds():
    worlds = {size: World(size) for size in (2, 4)}
    yield worlds
    for world in worlds.values():
        world.close()


def exact_parcels():
    def quantise(call):
        return Quantised(torch.cat([call.k, call.v], -1).flatten().view(torch.uint8))

    def forward(call, *arguments, run=passes.forward, **options):
        joined = call.key_source.memory.view(call.k.dtype).view(*call.k.shape[:-1], -1)
        k, v = joined.split([call.k.shape[-1], call.v.shape[-1]], -1)
        return run(call._replace(k=k, v=v, key_source=CONTIGUOUS), *arguments, **options)

    sizes = {"quantised_bytes": lambda call: call.k.nbytes + call.v.nbytes}
    yield mock.patch.multiple(passes, quantise=quantise, forward=forward, **sizes)
    yield mock.patch.object(_context, "travels_quantised", return_value=True)


def on_a_rank(tensors, mask, settings, device, **options):
    """`out`, `lse`, and the bytes that this rank sent."""
    cp = ContextParallel(tensors[0].shape[-3], mask, **settings)
    with ExitStack() as stack:
        for patch in exact_parcels() if device == "cpu" else ():
            stack.enter_context(patch)
        post = mock.Mock(wraps=_context.post)
        for sender in (_context, _quantised_team, _ulysses):
            stack.enter_context(mock.patch.object(sender, "post", post))
        out, lse = cp.attention(*(cp.shard(tensor.to(device)) for tensor in tensors), return_lse=True, **options)
    sent = sum(tensor.nbytes for call in post.call_args_list for _, tensor in call.args[1])
    return cp.gather(out).cpu(), cp.gather(lse, -2).cpu(), sent


def check(world, case, settings, bound=1e-5, device="cpu", options=None, **shapes):
    batch, mask, visible, inside = case
    q, k, v = inputs(batch, **shapes)[:3]
    exact, exact_lse = reference.attention(q.double(), k.double(), v.double(), visible)
    if inside is not None:
        q, k, v = with_nan(q, ~inside.any(3)), with_nan(k, ~inside.any(2)), with_nan(v, ~inside.any(2))
    for out, lse, _ in world.run(on_a_rank, (q, k, v), mask, settings, device, precision="8bit", **options or {}):
        assert (out - exact).norm() <= bound * exact.norm()
        torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=3 * bound)


@pytest.mark.parametrize(("ranks", "strategy"), [(2, "ring"), (4, "ring"), (4, "hybrid"), (4, "ulysses")])
@pytest.mark.parametrize("name", CASES)
def test_each_call_gets_its_own_keys(worlds, ranks, strategy, name):
    check(worlds[ranks], CASES[name], {"strategy": strategy})


def test_uneven_heads_and_empty_shards(worlds):
    check(worlds[4], CASES["causal"], {"strategy": "hybrid"}, heads=(15, 5))
    for heads in ((15, 5), (3, 1)):
        check(worlds[4], CASES["causal"], {"strategy": "ulysses"}, heads=heads)
    for strategy in ("ring", "ulysses"):
        settings = {"strategy": strategy, "replicated": range(3), "shard_sizes": [0, 300, 100, 0]}
        check(worlds[4], CASES["window"], settings)


def needing_gradients():
    cp = ContextParallel(TOKENS)
    q = cp.shard(torch.randn(TOKENS, 1, 8, requires_grad=True))
    cp.attention(q, q, q, precision="8bit")


def test_every_rank_refuses_gradients(worlds):
    assert all("has no backward pass" in answer.message for answer in worlds[2].attempt(needing_gradients))


GPU_SHAPES = {"tokens": 1203, "sizes": (128, 128), "dtype": torch.bfloat16}
on_each_backend = pytest.mark.parametrize(
    "backend", [pytest.param("sm90", marks=pytest.mark.hopper), pytest.param("sm80", marks=pytest.mark.fp8)]
)


@on_each_backend
@pytest.mark.parametrize("name", CASES)
def test_gpu_masks(worlds, backend, name):
    for strategy in ("ring", "ulysses"):
        check(worlds[2], cases(1203)[name], {"strategy": strategy}, 0.048, "cuda", {"backend": backend}, **GPU_SHAPES)


@pytest.mark.fp8
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_gpu_the_traffic_of_keys_and_values_halves(worlds, strategy):
    q, k, v = inputs(1, **GPU_SHAPES | {"tokens": 8192})[:3]
    (*_, full), (*_, less) = (
        worlds[2].run(on_a_rank, (q, k, v), None, {"strategy": strategy}, "cuda", precision=precision)[0]
        for precision in ("full", "8bit")
    )
    keys_and_values = (k.nbytes + v.nbytes) / (2 if strategy == "ring" else 4)
    assert 0.49 * keys_and_values < full - less < 0.5 * keys_and_values
