"""Hooks that follow a video pipeline, and say of each self-attention call which step, layer and video it is for."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from spanattn.compat._video import Video
from spanattn.compat.diffusers import _stand_ins
from spanattn.compat.diffusers._stand_ins import Call


class Family(NamedTuple):
    blocks: tuple[str, ...]  # the lists of blocks, in the order in which their layers count
    attention: str  # a block's self-attention
    text: str | None = None  # where it stands in self-attention: "first" or "last"
    frame_axis: int = 2  # of the latents


_HUNYUAN = Family(("transformer_blocks", "single_transformer_blocks"), "attn", "last")
FAMILIES = {
    "WanTransformer3DModel": Family(("blocks",), "attn1"),
    "WanVACETransformer3DModel": Family(("blocks", "vace_blocks"), "attn1"),
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "HunyuanVideo15Transformer3DModel": _HUNYUAN._replace(blocks=("transformer_blocks",)),
    "CogVideoXTransformer3DModel": Family(("transformer_blocks",), "attn1", "first", frame_axis=1),
}


class Place(NamedTuple):
    video: Video
    step: int
    layer: int


def models_of(pipe: Any) -> list[Any]:
    """Wan 2.2 has two, which share the steps."""
    found = (
        [pipe] if isinstance(pipe, nn.Module) else [getattr(pipe, n, None) for n in ("transformer", "transformer_2")]
    )
    models = [getattr(model, "_orig_mod", model) for model in found if model is not None]
    for model in models or [pipe]:
        family_of(model)
    return models


def family_of(model: object) -> Family:
    for kind in type(model).__mro__:
        if kind.__name__ in FAMILIES:
            return FAMILIES[kind.__name__]
    raise ValueError(
        f"{type(model).__name__} is not supported; the pipeline's transformer must be one of {', '.join(FAMILIES)}"
    )


def layers_of(model: nn.Module) -> list[nn.Module]:
    family = family_of(model)
    return [getattr(block, family.attention) for blocks in family.blocks for block in getattr(model, blocks)]


def need_scheduler(pipe: Any, name: str) -> None:
    if getattr(pipe, "scheduler", None) is None:
        raise ValueError(f"{name} needs a pipeline, whose scheduler knows the steps, and not a {type(pipe).__name__}")


class Watch:
    """Of one model. Without `pipe`, every call is of step 0."""

    def __init__(self, model: Any, pipe: Any, listener: Callable[[Call, Place], Tensor | None]) -> None:
        _stand_ins.install()
        self._family, self._pipe, self._listener = family_of(model), pipe, listener
        self._signature = inspect.signature(type(model).forward)
        self._place: Place | None = None  # while the model runs
        self._to_recompute: set[Place] = set()  # of the calls that gradient checkpointing will repeat
        self._has_recomputed = False
        # Later, a cache may stand in for a layer. Until each has been heard once, silence means that we were bypassed.
        self._unheard: set[int] = set()
        self._hooks = [
            model.register_forward_pre_hook(self._begin, with_kwargs=True),
            model.register_forward_hook(self._end, always_call=True),
        ]
        for number, layer in enumerate(layers_of(model)):
            self._unheard.add(number)
            self._hooks.append(layer.register_forward_pre_hook(partial(self._enter, number)))
            self._hooks.append(layer.register_forward_hook(partial(self._leave, number), always_call=True))
        torch.compiler.reset()  # compiled code does not notice hooks

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        torch.compiler.reset()

    @_disable_dynamo
    def _begin(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = self._signature.bind_partial(model, *args, **kwargs).arguments
        latents, patch = given["hidden_states"], model.config.patch_size
        if isinstance(patch, int):
            patch = (model.config.get("patch_size_t") or 1, patch, patch)
        frames, height, width = (latents.shape[axis] for axis in (self._family.frame_axis, 3, 4))
        video = Video((frames // patch[0], height // patch[1], width // patch[2]), self._family.text == "first")
        self._place = Place(video, 0 if self._pipe is None else self._step_of(given["timestep"]), 0)
        if torch.is_grad_enabled() and model.gradient_checkpointing:
            self._to_recompute = {self._place} | (set() if self._has_recomputed else self._to_recompute)
            self._has_recomputed = False

    @_disable_dynamo
    def _end(self, *_: object) -> None:
        self._place = None

    def _current_place(self) -> Place:
        if self._place is not None:
            return self._place
        if torch._C._current_graph_task_id() == -1 or not self._to_recompute:
            raise RuntimeError("a layer runs outside a call of the model; call the model itself, and not its forward")
        self._has_recomputed = True
        if len(self._to_recompute) > 1:
            raise RuntimeError(
                "gradient checkpointing repeats calls with different grids or steps, which spanattn cannot tell apart; "
                "run each call's backward pass before the next call"
            )
        return next(iter(self._to_recompute))

    def _step_of(self, timestep: Tensor) -> int:
        """Guidance calls the model twice a step, so counting calls would not do. Given frames have timestep 0."""
        schedule = self._pipe.scheduler.timesteps.to(timestep)
        return int((schedule.double() - timestep.max()).abs().argmin())

    @_disable_dynamo
    def _enter(self, number: int, _layer: nn.Module, _args: object) -> None:
        _stand_ins.layer.listeners += (partial(self._hear, number),)

    @_disable_dynamo
    def _leave(self, number: int, layer: Any, _args: object, output: object) -> None:
        _stand_ins.layer.listeners = ()
        may_be_skipped = hasattr(layer, "_diffusers_hook")
        if number in self._unheard and output is not None and not may_be_skipped:
            raise RuntimeError(
                f"{type(layer.processor).__name__}, the processor of layer {number}, does not call diffusers' "
                "attention, so spanattn cannot take its place"
            )

    def _hear(self, number: int, call: Call) -> Tensor | None:
        place = self._current_place()
        self._unheard.discard(number)
        video = place.video
        if self._family.text is None and call.parallel_config is None and call.q.shape[1] != video.tokens:
            raise ValueError(
                f"self-attention has {call.q.shape[1]} tokens, but the latents have a grid of {video.grid}"
            )
        return self._listener(call, place._replace(layer=number))
