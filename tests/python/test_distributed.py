"""`ContextParallel` on 1 to 4 real processes."""

import os
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import reference
from checks import assert_identical, assert_l2_close
from parallel_cases import CASES, TOKENS, check, check_options, inputs, on_all_ranks
from spanattn import masks
from spanattn.distributed import ContextParallel, _agreement
from worlds import World

GRIDS = [
    (1, "ulysses"),
    (2, "ring"),
    (2, "ulysses"),
    (3, "ring"),
    (3, "ulysses"),
    (4, "ring"),
    (4, "ulysses"),
    (4, "hybrid"),
]
on_each_grid = pytest.mark.parametrize(("ranks", "strategy"), GRIDS)
on_some_grids = pytest.mark.parametrize(
    ("ranks", "strategy"), [(1, "ring"), (3, "ring"), (3, "ulysses"), (4, "hybrid")]
)


@pytest.fixture(scope="module")
def worlds():
    worlds = {size: World(size) for size in (1, 2, 3, 4)}
    yield worlds
    for world in worlds.values():
        world.close()


@on_each_grid
@pytest.mark.parametrize("name", CASES)
def test_masks(worlds, ranks, strategy, name):
    check(worlds[ranks], CASES[name], {"strategy": strategy})


@on_each_grid
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_dtypes(worlds, ranks, strategy, dtype):
    options = {"backend": "portable"} if dtype == torch.float64 else {}
    check(worlds[ranks], CASES["causal"], {"strategy": strategy}, dtype=dtype, options=options)


@on_some_grids
@pytest.mark.parametrize("name", ["window", "packed", "blocks"])
def test_portable(worlds, ranks, strategy, name):
    check(worlds[ranks], CASES[name], {"strategy": strategy}, options={"backend": "portable"})


@on_some_grids
def test_a_neighborhood(worlds, ranks, strategy):
    tokens = 1700
    visible = reference.blocks(reference.original_neighborhood(tokens, 3), 128, 128, tokens, tokens)
    case = (None, masks.neighborhood(tokens, 3), visible, None)
    check(worlds[ranks], case, {"strategy": strategy}, tokens=tokens, heads=(2, 1))


@on_some_grids
@pytest.mark.parametrize("heads", [(1, 1), (5, 5), (7, 1), (15, 5)], ids=str)
def test_heads_that_the_ranks_do_not_divide(worlds, ranks, strategy, heads):
    check(worlds[ranks], CASES["causal"], {"strategy": strategy}, heads=heads, dtype=torch.bfloat16)


@on_some_grids
@pytest.mark.parametrize("tokens", [0, 1, 2, 5])
def test_ranks_without_tokens(worlds, ranks, strategy, tokens):
    case = (2, masks.causal(), reference.causal(tokens, tokens), None)
    check(worlds[ranks], case, {"strategy": strategy}, tokens=tokens)


@on_each_grid
@pytest.mark.parametrize("name", ["full", "window", "packed"])
def test_dropout_and_the_other_options_equal_one_device(worlds, ranks, strategy, name):
    check_options(worlds[ranks], CASES[name], {"strategy": strategy}, 1e-5)


@on_some_grids
@pytest.mark.parametrize("replicated", [range(30), range(TOKENS - 30, TOKENS), range(90, 300)], ids=str)
def test_replicated_tokens(worlds, ranks, strategy, replicated):
    check(worlds[ranks], CASES["causal"], {"strategy": strategy, "replicated": replicated})


@on_some_grids
def test_given_shards(worlds, ranks, strategy):
    settings = {
        "strategy": strategy,
        "replicated": range(3),
        "shard_sizes": [0, 300, 100, 0][:ranks] if ranks > 1 else [400],
    }
    check(worlds[ranks], CASES["window"], {**settings, "check_calls": False})


def test_results_repeat_bit_for_bit(worlds):
    arguments = (worlds[4], inputs(2), masks.causal(), {"strategy": "hybrid"}, {"deterministic": True})
    assert_identical(on_all_ranks(*arguments), on_all_ranks(*arguments))


def two_layers(x, weights, attend):
    for weight in weights:
        x = x + attend(*torch.einsum("bsc,cnhd->nbshd", x, weight)).flatten(-2)
    return x


def train_a_step(x, weights, wrapper):
    cp = ContextParallel(x.shape[1], masks.causal(), strategy="hybrid", replicated=range(40, 50))
    model = {
        "none": two_layers,
        "compile": torch.compile(two_layers, backend="aot_eager"),
        "checkpoint": partial(checkpoint, two_layers, use_reentrant=False),
    }[wrapper]
    weights.requires_grad_()
    cp.gather(model(cp.shard(x, 1), weights, cp.attention), 1).square().sum().backward()
    return weights.grad


@pytest.mark.parametrize("wrapper", ["none", "compile", "checkpoint"])
def test_a_model_s_gradients_are_the_sum_over_the_ranks(worlds, wrapper):
    x, weights = torch.randn(2, 101, 16), torch.randn(2, 16, 3, 2, 8) / 4
    summed = sum(worlds[4].run(train_a_step, x, weights, wrapper))
    weights = weights.double().requires_grad_()
    plain = two_layers(x.double(), weights, lambda *qkv: reference.attention(*qkv, reference.causal(101, 101))[0])
    plain.square().sum().backward()
    assert_l2_close(summed, weights.grad, torch.float32, "dweights")


def attend_in_a_new_context(q, k, v, group):
    cp = ContextParallel(len(q), masks.causal(), group=group)
    return cp.gather(cp.attention(*map(cp.shard, (q, k, v))))


def build_contexts_in_compiled_code(calls):
    """The results, and how often the ranks opened their channel. Opened again, it can find stale addresses and hang."""
    group, compiled = dist.new_group(), torch.compile(attend_in_a_new_context, backend="aot_eager")
    opened, store_of = [], _agreement.store_of

    @torch.compiler.disable
    def fresh_store(group, purpose):  # so that a failure is no hang
        opened.append(purpose)
        return store_of(group, f"{purpose}-{len(opened)}")

    with mock.patch.object(_agreement, "store_of", fresh_store):
        return [compiled(*qkv, group) for qkv in calls], len(opened)


def test_compiled_code_can_build_contexts(worlds):
    calls = [inputs(None, tokens)[:3] for tokens in (40, 40, 56)]
    for outs, channels in worlds[2].run(build_contexts_in_compiled_code, calls):
        assert channels == 1
        for out, qkv in zip(outs, calls, strict=True):
            exact, _ = reference.attention(*(t.double() for t in qkv), reference.causal(len(out), len(out)))
            assert_l2_close(out, exact, torch.float32)


def shards_and_positions(cp, tensor):
    return cp.shard(tensor, 0), cp.positions()


def compile_for_many_contexts():
    compiled = torch.compile(shards_and_positions, backend="aot_eager", fullgraph=True)
    for tokens, mask in ((40, None), (56, None), (1000, masks.causal()), (1500, masks.causal()), (1, None)):
        cp, tensor = ContextParallel(tokens, mask), torch.randn(tokens, 3)
        assert_identical(compiled(cp, tensor), shards_and_positions(cp, tensor))


def test_shard_and_positions_stay_in_the_graph_when_the_context_changes(worlds):
    worlds[2].run(compile_for_many_contexts)


def in_odd_and_even_groups(q, k, v):
    group = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
    cp = ContextParallel(TOKENS, masks.causal(), group=group)
    q, k, v = (cp.shard(tensor[dist.get_rank() % 2]) for tensor in (q, k, v))
    return cp.gather(cp.attention(q, k, v))


def test_groups_inside_the_world(worlds):
    q, k, v, *_ = inputs(2)
    exact, _ = reference.attention(q.double(), k.double(), v.double(), reference.causal(TOKENS, TOKENS))
    for rank, out in enumerate(worlds[4].run(in_odd_and_even_groups, q, k, v)):
        assert_l2_close(out, exact[rank % 2], torch.float32)


def as_users_pass_them(q, k, v):
    lengths = torch.tensor([0, 100, TOKENS])
    cp = ContextParallel(TOKENS, masks.packed(lengths), strategy="hybrid")
    lengths[1] = 7
    local = [cp.shard(tensor) for tensor in (q, k, v)]
    clean = cp.attention(*(tensor.bfloat16() for tensor in local))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu", torch.bfloat16), torch.inference_mode(), torch.device("meta"):
            strided = cp.attention(*(tensor.mT.contiguous().mT for tensor in local))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(clean, strided)
    return cp.gather(clean)


def test_strides_autocast_defaults_and_a_mask_that_is_written_to(worlds):
    q, k, v, *_ = inputs(1)
    visible = reference.packed([0, 100, TOKENS], [0, 100, TOKENS], TOKENS, TOKENS)
    exact, _ = reference.attention(*(tensor.bfloat16().double() for tensor in (q, k, v)), visible)
    assert_l2_close(worlds[4].run(as_users_pass_them, q, k, v)[0], exact, torch.bfloat16)


def bytes_sent(mask, heads, strategy="ring"):
    sent, batch_isend_irecv = [], dist.batch_isend_irecv

    def counting(operations):
        sent.extend(operation.tensor.nbytes for operation in operations if operation.op is dist.isend)
        return batch_isend_irecv(operations)

    cp = ContextParallel(400, mask, strategy=strategy)
    dist.batch_isend_irecv = counting
    try:
        cp.attention(*map(cp.shard, inputs(None, 400, heads, (8, 8))[:3]))
    finally:
        dist.batch_isend_irecv = batch_isend_irecv
    return sum(sent)


def test_only_the_key_heads_and_the_keys_that_are_seen_travel(worlds):
    token = 2 * 8 * 4
    assert worlds[4].run(bytes_sent, None, (6, 1)) == [3 * 100 * token] * 4
    assert sum(worlds[4].run(bytes_sent, masks.window(4, 0), (6, 1))) == 3 * 4 * token
    assert sum(worlds[4].run(bytes_sent, masks.packed([0, 100, 200, 300, 400]), (6, 1))) == 0


def test_a_member_s_own_heads_do_not_travel(worlds):
    head = 100 * 8 * 4
    assert worlds[4].run(bytes_sent, None, (4, 4), "ulysses") == [4 * 3 * head] * 4  # of q, k, v and out


class Writes(TorchDispatchMode):
    """Lists torch's operations that are neither views nor bare allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.name():
            self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


def writes_of_both_passes(strategy, batch):
    cp = ContextParallel(TOKENS, masks.window(20, 0), strategy=strategy, replicated=range(9))
    *leaves, dout, _ = inputs(batch, dtype=torch.bfloat16)
    with Writes() as writes:
        torch.autograd.grad(cp.attention(*(leaf.requires_grad_() for leaf in leaves)), leaves, dout)
    return writes.names


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@pytest.mark.parametrize("batch", [None, 2])
def test_a_rank_alone_copies_clears_and_sends_nothing(worlds, strategy, batch):
    assert worlds[1].run(writes_of_both_passes, strategy, batch) == [[]]


def chosen(mask, **settings):
    cp = ContextParallel(4096, mask, **settings)
    return cp.strategy, cp.ring_size


@pytest.mark.parametrize(
    ("mask", "settings", "choice"),
    [
        (None, {}, ("ring", 4)),
        (None, {"heads": 8}, ("ulysses", 1)),
        (None, {"heads": 6}, ("hybrid", 2)),
        (None, {"heads": 7}, ("ring", 4)),
        (None, {"heads": (32, 1)}, ("ring", 4)),
        (masks.window(64, 0), {"heads": 8}, ("ring", 4)),
        (None, {"ring_size": 2}, ("hybrid", 2)),
    ],
)
def test_auto(worlds, mask, settings, choice):
    assert worlds[4].run(chosen, mask, **settings) == [choice] * 4


def with_one_rank_astray(fault):
    def pick(name, right, wrong):
        return wrong if fault == name and dist.get_rank() == 1 else right

    mask = masks.packed([0, pick("mask", 20, 21), 40])
    cp = ContextParallel(pick("tokens", 60, 61), mask, strategy=pick("strategy", "ring", "ulysses"))
    shape = (cp.local_tokens + pick("shard", 0, 1), pick("heads", 2, 4), 8)
    q = torch.randn(shape, dtype=pick("dtype", torch.float32, torch.bfloat16), requires_grad=pick("graph", True, False))
    if pick("call", False, True):
        return cp.gather(q)
    return cp.attention(q, q, q, scale=pick("scale", 1.0, 2.0))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("tokens", "ranks disagree on tokens in ContextParallel: rank 0 has 60, rank 1 has 61"),
        ("mask", "ranks disagree on mask"),
        ("strategy", "ranks disagree on strategy"),
        ("heads", "ranks disagree on q in attention: rank 0 has [tokens, 2, 8] of"),
        ("dtype", "rank 1 has [tokens, 2, 8] of torch.bfloat16"),
        ("scale", "ranks disagree on scale"),
        ("graph", "ranks disagree on whether gradients are needed"),
        ("call", "rank 0 has attention, rank 1 has gather"),
        ("shard", "tokens along axis -3"),
    ],
)
def test_every_rank_is_told_of_a_disagreement_and_can_go_on(worlds, fault, message):
    for answer in worlds[3].attempt(with_one_rank_astray, fault):
        assert answer.kind == "ValueError"
        assert message in answer.message
    worlds[3].run(with_one_rank_astray, None)


def build_and_call(tokens=12, mask=None, options=None, **settings):
    cp = ContextParallel(tokens, mask, **settings)
    q = cp.shard(torch.randn(12, 2, 8))
    return cp.attention(q, q, q, **(options or {}))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"tokens": -1}, "ValueError", "tokens is -1"),
        ({"tokens": 1.5}, "TypeError", "tokens is 1.5"),
        ({"tokens": 13}, "ValueError", "the tensor to shard has shape [12, 2, 8]; it must have 13 tokens"),
        ({"mask": torch.ones(12, 12)}, "TypeError", "mask is a Tensor"),
        ({"mask": masks.dense(torch.ones(12, 12))}, "ValueError", "mask holds masks.dense"),
        ({"mask": masks.packed([0, 13])}, "ValueError", "cu_seqlens_q[1] is 13"),
        ({"mask": masks.padded([1, 2])}, "ValueError", "q_lens has shape [2]"),
        ({"strategy": "star"}, "ValueError", "strategy is 'star'"),
        ({"strategy": "hybrid", "ring_size": 3}, "ValueError", "ring_size is 3"),
        ({"heads": (4, 3)}, "ValueError", "heads is (4, 3)"),
        ({"replicated": range(10, 14)}, "ValueError", "replicated is range(10, 14)"),
        ({"replicated": 3}, "TypeError", "replicated is a int"),
        ({"shard_sizes": [5, 5]}, "ValueError", "shard_sizes is [5, 5]"),
        ({"group": 3}, "TypeError", "group is 3"),
        ({"options": {"bias": torch.zeros(12, 12)}}, "ValueError", "bias is given"),
        ({"options": {"sinks": [1.0]}}, "ValueError", "sinks has shape [1]"),
        ({"options": {"backend": "sm90"}}, "ValueError", "sm90 cannot run on cpu"),
    ],
)
def test_bad_input(worlds, arguments, kind, message):
    for answer in worlds[2].attempt(build_and_call, **arguments):
        assert answer.kind == kind
        assert message in answer.message


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="call init_process_group first"):
        ContextParallel(12)


TIMEOUT_SECONDS = 3


def lose_a_rank(strategy, moment, is_silent):
    """The seconds until the others got an error. A silent rank stays connected, and does nothing."""
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=TIMEOUT_SECONDS))
    cp = ContextParallel(64, group=group, strategy=strategy)
    q = cp.shard(torch.randn(64, 4, 8)).requires_grad_()
    out = cp.attention(q, q, q)
    dist.barrier()
    if dist.get_rank() == 1:
        if not is_silent:
            os._exit(1)
        return time.sleep(TIMEOUT_SECONDS + 2)
    began = time.monotonic()
    with pytest.raises(RuntimeError):
        out.sum().backward() if moment == "backward" else cp.attention(q, q, q)
    return time.monotonic() - began


@pytest.mark.parametrize(
    ("ranks", "strategy", "moment", "is_silent"),
    [
        (3, "ring", "forward", True),
        (3, "ring", "backward", True),
        (3, "ulysses", "backward", True),
        # Last, since they end their worlds.
        (2, "ring", "forward", False),
        (3, "ring", "backward", False),
        (4, "hybrid", "backward", False),
    ],
)
def test_a_lost_rank_is_an_error_on_the_others(worlds, ranks, strategy, moment, is_silent):
    try:
        answers = worlds[ranks].run(lose_a_rank, strategy, moment, is_silent)
    finally:
        if not is_silent:
            worlds[ranks].close()
    assert answers.pop(1) is None
    assert max(answers) < TIMEOUT_SECONDS + 1.5
