"""diffusers' own context parallelism, on four processes."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig

import reference
from checks import assert_l2_close
from diffusers_models import MODELS, counted_calls
from spanattn.compat.diffusers import accelerate, attention_backend, register
from worlds import World


@pytest.fixture(scope="module")
def world():
    world = World(4)
    yield world
    world.close()


@torch.no_grad()
def run_wan(settings, grid, mask):
    torch.manual_seed(0)
    model, inputs = MODELS["wan"](grid)
    with counted_calls():
        if mask is not None:
            accelerate(model, mask)
        expected = model(**inputs).sample
        if mask is None:
            register()
        # diffusers expects an accelerator.
        with mock.patch.multiple(torch.accelerator, device_count=lambda: 1, current_accelerator=lambda: "cpu"):
            model.enable_parallelism(config=ContextParallelConfig(**settings))
            torch.testing.assert_close(model(**inputs, return_dict=False)[0], expected)


@pytest.mark.parametrize(
    ("settings", "grid", "mask"),
    [
        ({"ring_degree": 4}, (2, 4, 5), None),
        ({"ulysses_degree": 4}, (2, 4, 5), None),
        ({"ring_degree": 2, "ulysses_degree": 2}, (2, 4, 5), None),
        ({"ring_degree": 4}, (6, 12, 20), "neighborhood"),
        ({"ring_degree": 2, "ulysses_degree": 2}, (6, 12, 20), "radial"),
    ],
    ids=str,
)
def test_wan_gives_what_it_gives_on_one_rank(world, settings, grid, mask):
    world.run(run_wan, settings, grid, mask)


def test_masks_that_need_the_whole_video_are_refused(world):
    for answer in world.attempt(run_wan, {"ring_degree": 4}, (2, 4, 5), "top_blocks"):
        assert "top_blocks needs the whole video" in answer.message


def attend_shard(tensors, mask, mask_axis, is_causal):
    mesh = SimpleNamespace(get_group=lambda: dist.group.WORLD)
    settings = SimpleNamespace(_flattened_mesh=mesh, ring_degree=2, ulysses_anything=tensors[1].shape[1] % 4 != 0)
    config = SimpleNamespace(context_parallel_config=settings)
    *own, dout = (tensor.tensor_split(4, 1)[dist.get_rank()].requires_grad_() for tensor in tensors)
    mask = mask if mask_axis is None else mask.tensor_split(4, mask_axis)[dist.get_rank()]
    out = attention_backend(*own, mask, is_causal=is_causal, _parallel_config=config)
    return out.detach(), *torch.autograd.grad(out, own, dout)


@pytest.mark.parametrize(
    ("queries", "keys", "mask_shape", "mask_axis", "is_causal"),
    [
        (40, 40, None, None, True),
        (41, 41, None, None, True),
        (40, 24, None, None, True),
        (40, 40, (2, 40), 1, False),
        (41, 41, (2, 41), 1, False),
        (40, 40, (2, 40), None, False),
        (40, 24, (2, 1, 40, 24), None, False),
        (40, 24, (2, 1, 40, 24), 2, False),
    ],
)
def test_masks_uneven_shards_and_gradients(world, queries, keys, mask_shape, mask_axis, is_causal):
    tensors = [torch.randn(2, tokens, 2, 8) for tokens in (queries, keys, keys, queries)]
    mask = mask_shape and torch.rand(mask_shape) < 0.7
    visible = reference.causal_top_left(queries, keys) if is_causal else mask.view(2, 1, -1, keys)
    wide = [tensor.double().requires_grad_() for tensor in tensors[:3]]
    out = reference.attention(*wide, visible)[0]
    answers = world.run(attend_shard, tensors, mask, mask_axis, is_causal)
    for n, exact in enumerate([out, *torch.autograd.grad(out, wide, tensors[3].double())]):
        assert_l2_close(torch.cat([answer[n] for answer in answers], 1), exact, torch.float32)
