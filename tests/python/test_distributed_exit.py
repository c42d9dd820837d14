"""Nothing of ours keeps a destroyed group: a gloo thread that outlives Python can abort the process."""

import sys
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from programs import output_of
from spanattn.compat import lightx2v
from spanattn.compat.diffusers import attention_backend
from spanattn.distributed import ContextParallel
from worlds import World


@pytest.fixture(scope="module")
def world():
    world = World(2)
    yield world
    world.close()


def context_and_graph(group, q, **settings):
    cp = ContextParallel(len(q), group=group, **settings)
    return cp, cp.gather(cp.attention(*[cp.shard(q)] * 3))


def lightx2v_ring(group, q):
    return lightx2v.RingComm(group), lightx2v.RingAttnWeight().apply_new(q, q, q, seq_p_group=group)


def diffusers_ring(group, q, keys):
    mesh = SimpleNamespace(get_group=lambda: group)
    config = SimpleNamespace(context_parallel_config=SimpleNamespace(_flattened_mesh=mesh, ring_degree=2))
    return attention_backend(q[None], q[None, :keys], q[None, :keys], _parallel_config=config)


USES = {
    "ring": partial(context_and_graph, strategy="ring"),
    "ulysses": partial(context_and_graph, strategy="ulysses"),
    "replicated": partial(context_and_graph, replicated=range(4)),
    "lightx2v": lightx2v_ring,
    "diffusers": partial(diffusers_ring, keys=16),
    "diffusers-cross": partial(diffusers_ring, keys=8),
}


def destroy_after(use):
    """What `use` returned, and whether its group lives on."""
    group = weakref.ref(dist.new_group())
    kept = use(group(), torch.randn(16, 2, 8, requires_grad=True))
    dist.barrier()
    dist.destroy_process_group(group())
    return kept, group() is not None


def lives_on(use):
    return destroy_after(use)[1]


@pytest.mark.parametrize("name", USES)
def test_contexts_graphs_and_caches_let_a_group_end(world, name):
    assert world.run(lives_on, USES[name]) == [False, False]


def use_too_late(name):
    (cp, out), _ = destroy_after(USES[name])
    q = cp.shard(out)
    for call in (out.sum().backward, partial(cp.attention, q, q, q), partial(cp.gather, q)):
        with pytest.raises(RuntimeError, match="the process group has been destroyed"):
            call()


@pytest.mark.parametrize("name", ["ring", "ulysses", "replicated"])
def test_a_destroyed_group_is_an_error(world, name):
    world.run(use_too_late, name)


def words_printed_by(program):
    return output_of(sys.executable, "-c", program, GLOO_SOCKET_IFNAME="lo").split()


COUNTING_THREADS = """
import atexit, os
def print_threads():
    print(len(os.listdir("/proc/self/task")) - earlier_threads)
atexit.register(print_threads)  # the first to be registered runs last

import torch, torch.distributed as dist, spanattn
torch.set_num_threads(1)
torch.cuda.is_available()  # a driver may start threads of its own
earlier_threads = len(os.listdir("/proc/self/task"))
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
kept = {kept}
cp = spanattn.distributed.ContextParallel(16)
out = cp.attention(*torch.randn(3, 16, 2, 8))
print_threads()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(("kept", "groups_left"), [("None", 0), ("dist.group.WORLD", 1)])
def test_only_the_threads_of_a_group_that_the_program_keeps_reach_the_exit(kept, groups_left):
    of_two_groups, at_exit = map(int, words_printed_by(COUNTING_THREADS.format(kept=kept)))
    assert of_two_groups > 0
    assert at_exit == groups_left * of_two_groups // 2


CLOSING_A_LINK = """
import torch, torch.distributed as dist
from unittest.mock import Mock
from spanattn.distributed._link import Link
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.ProcessGroupNCCL = Mock(return_value=Mock(shutdown=lambda: print("closed")))
link = Link(dist.group.WORLD, torch.device("cpu"), blocks=4)
{ending}
print("exit")
"""


@pytest.mark.parametrize(
    ("ending", "events"),
    [
        ("dist.destroy_process_group()", ["closed", "exit"]),
        ("kept = dist.group.WORLD; dist.destroy_process_group()", ["exit", "closed"]),
        ("del link", ["exit"]),
    ],
)
def test_a_link_waits_for_the_other_ranks_only_once_its_group_is_destroyed(ending, events):
    assert words_printed_by(CLOSING_A_LINK.format(ending=ending)) == events
