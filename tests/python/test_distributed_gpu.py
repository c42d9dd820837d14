"""`ContextParallel` on one GPU: two processes that share it, over gloo and over NCCL."""

import weakref
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import spanattn
from parallel_cases import cases, check, check_options
from spanattn.distributed import ContextParallel
from spanattn.distributed._link import Link
from spanattn.distributed._traffic import post
from worlds import World

pytestmark = pytest.mark.gpu

TOKENS = 1203
CASES = cases(TOKENS)
SHAPES = {"device": "cuda", "tokens": TOKENS, "sizes": (128, 128)}
on_each_grid = pytest.mark.parametrize(
    ("backend", "strategy"), [(backend, strategy) for backend in ("gloo", "nccl") for strategy in ("ring", "ulysses")]
)


@pytest.fixture(scope="module")
def worlds():
    worlds = {"gloo": World(2), "nccl": World(2, "nccl")}
    yield worlds
    for world in worlds.values():
        world.close()


# NCCL's kernels spin while the other rank has the GPU, so it gets few cases.
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize(
    ("backend", "name"), [*(("gloo", name) for name in CASES), ("nccl", "full"), ("nccl", "packed")]
)
def test_masks(worlds, gpu, backend, strategy, name):
    settings = {"strategy": strategy, "replicated": range(TOKENS - 77, TOKENS) if name == "full" else range(0)}
    check(worlds[backend], CASES[name], settings, options={"backend": gpu.backend}, dtype=torch.bfloat16, **SHAPES)


def tile_shape(backend):
    q = torch.zeros(1, 8, 1, 64, device="cuda", dtype=torch.bfloat16)
    return spanattn.explain(q, q, q, backend=backend).tile_shape


def test_the_ranks_run_the_tiles_under_test(worlds, gpu):
    assert worlds["gloo"].run(tile_shape, gpu.backend) == [tile_shape(gpu.backend)] * 2


@on_each_grid
def test_float16_and_heads_that_the_ranks_do_not_divide(worlds, backend, strategy):
    check(worlds[backend], CASES["causal"], {"strategy": strategy}, dtype=torch.float16, heads=(9, 3), **SHAPES)


@on_each_grid
@pytest.mark.parametrize("name", ["full", "packed"])
def test_dropout_and_the_other_options_equal_one_device(worlds, backend, strategy, name):
    check_options(worlds[backend], CASES[name], {"strategy": strategy}, 1e-3, dtype=torch.float16, **SHAPES)


def trade(spare_processors):
    """Whether strided messages arrive in order, and the most blocks that NCCL may use for them."""
    rank, link = dist.get_rank(), Link.of(dist.group.WORLD, torch.device("cuda", 0), spare_processors)
    torch.manual_seed(0)
    both = torch.randn(2, 2, 3, 1000, 8, device="cuda", dtype=torch.bfloat16).mT
    received = torch.zeros(both.shape[1:], device="cuda", dtype=both.dtype)
    post(dist.group.WORLD, *([(1 - rank, tensor) for tensor in side] for side in (both[rank], received)), link)()
    return torch.equal(both[1 - rank], received), link and link._nccl.options.config.max_ctas


@pytest.mark.parametrize(("spare_processors", "blocks"), [(0, None), (4, 4), (7, 4), (100, 32)])
def test_messages_through_nccl(worlds, spare_processors, blocks):
    assert worlds["nccl"].run(trade, spare_processors) == [(True, blocks)] * 2


def destroy_a_rings_group():
    """How often its second communicator was closed, and a sum over the world afterwards."""
    group = weakref.ref(dist.new_group())
    cp = ContextParallel(TOKENS, group=group(), strategy="ring")
    q = torch.randn(cp.local_tokens, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    cp.attention(q, q, q).sum().backward()
    cp._link._nccl = nccl = Mock(wraps=cp._link._nccl)
    dist.destroy_process_group(group())
    ranks = torch.ones(1, device="cuda")
    dist.all_reduce(ranks)
    return nccl.shutdown.call_count, ranks.item()


def test_destroying_a_group_closes_its_rings_communicator(worlds):
    assert worlds["nccl"].run(destroy_a_rings_group) == [(1, 2)] * 2


def call_without_waiting(strategy):
    cp = ContextParallel(TOKENS, CASES["packed"][1], strategy=strategy, replicated=range(9))
    q = torch.randn(cp.local_tokens, 2, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    cp.attention(q, q, q).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        cp.gather(cp.attention(q, q, q, dropout_p=0.1)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_a_call_over_nccl_never_waits_for_the_device(worlds, strategy):
    worlds["nccl"].run(call_without_waiting, strategy)
