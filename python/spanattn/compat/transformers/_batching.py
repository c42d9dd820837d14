"""Continuous batching, which gathers each request's keys from its pages and passes offsets in place of a mask."""

from collections.abc import Container, Mapping
from functools import wraps
from typing import Any

from torch import Tensor, nn

from spanattn.compat._masks import flash_packing
from spanattn.masks import Mask


def admit(names: Container[str]) -> None:
    """The manager knows only transformers' own implementations, and would replace or refuse ours."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None or switch.__dict__.get("admits_spanattn"):
        return

    @wraps(switch)
    def unless_ours(manager: object, model: Any, *arguments: object, **keywords: object) -> None:
        if model.config._attn_implementation not in names:
            switch(manager, model, *arguments, **keywords)

    unless_ours.__dict__["admits_spanattn"] = True
    ContinuousBatchingManager.switch_to_cb_friendly_attn = unless_ours  # type: ignore[method-assign,assignment]


def is_batching(keywords: Mapping[str, object]) -> bool:
    return "write_index" in keywords


def requests_mask(
    module: nn.Module, attention_mask: object, q_offsets: Tensor | None, k_offsets: object, cache: object
) -> Mask:
    """A layer that has gathered its keys has picked its offsets from a dict, and does not pass the cache on."""
    if attention_mask is not None or cache is not None or q_offsets is None or not isinstance(k_offsets, Tensor):
        raise NotImplementedError(
            f"{type(module).__name__} builds a mask or leaves the cache to its attention function, so spanattn cannot "
            'serve it in continuous batching; upgrade transformers, or use attn_implementation="sdpa"'
        )
    return flash_packing(q_offsets, k_offsets, True, (_window(module) - 1, 0))


def _window(module: nn.Module) -> int:
    """By the cache's own rule, since not every layer passes its window on. 0 if it has none."""
    config: Any = module.config
    types = getattr(config, "layer_types", None)
    if types is not None and types[module.layer_idx] != "sliding_attention":
        return 0
    return getattr(config, "sliding_window", None) or 0
