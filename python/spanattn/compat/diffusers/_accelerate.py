"""A sparse mask, and 8 bits, for one video pipeline."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from spanattn._runtime.options import Precision
from spanattn.compat._video import Choices, Sparsity
from spanattn.compat.diffusers._parallel import Shards, attend_shards
from spanattn.compat.diffusers._stand_ins import Call
from spanattn.compat.diffusers._watch import Place, Watch, layers_of, models_of, need_scheduler
from spanattn.compat.sdpa import refuse_shards

_WATCH = "_spanattn_watch"


class Acceleration:
    """What `accelerate` did. As a context manager, it undoes that on the way out."""

    def __init__(self, watches: list[tuple[Any, Watch]]) -> None:
        self._watches = watches

    def undo(self) -> None:
        for model, watch in self._watches:
            if vars(model).get(_WATCH) is watch:
                vars(model).pop(_WATCH).remove()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()


def accelerate(
    pipe: Any,
    mask: str = "dense",
    precision: Precision = "full",
    *,
    dense_steps: int = 0,
    dense_layers: int = 0,
    mask_options: Mapping[str, Any] | None = None,
) -> Acceleration:
    """Runs the self-attention of a Wan, HunyuanVideo or CogVideoX pipeline on spanattn. A later call replaces this one.

    Args:
        pipe: The pipeline, or without `dense_steps` its transformer.
        mask: `"dense"`, `"neighborhood"`, `"radial"`, `"tiles"` or `"top_blocks"`. Text tokens are never hidden.
        precision: `"8bit"` allows approximate products, in the dense steps and layers too.
        dense_steps: How many of the schedule's first steps have no sparse mask.
        dense_layers: How many of the first layers have none.
        mask_options: Keywords for the mask's function, such as `{"keep": 0.1}`.
    """
    choices = Choices(Sparsity.of(mask, mask_options), precision, dense_steps, dense_layers)
    models = models_of(pipe)
    if choices.counts_steps:
        need_scheduler(pipe, "dense_steps")
    if not choices.sparsity.is_dense and dense_layers >= (layers := max(len(layers_of(model)) for model in models)):
        raise ValueError(f"dense_layers is {dense_layers}, which leaves none of the {layers} layers for {mask}")
    for model in models:
        if _WATCH in vars(model):
            vars(model).pop(_WATCH).remove()
        vars(model)[_WATCH] = Watch(model, pipe if choices.counts_steps else None, partial(_attend, choices))
    return Acceleration([(model, vars(model)[_WATCH]) for model in models])


def _attend(choices: Choices, call: Call, place: Place) -> Tensor:
    refuse_shards(call.q, call.k, call.v)
    if call.is_causal:
        raise ValueError("is_causal is set, but the video masks are for attention in both directions")
    sparsity, precision = choices.sparsity_at(place.step, place.layer), choices.precision
    if call.parallel_config is None:
        return sparsity.attend(
            *call[:3], place.video, call.cells(), scale=call.scale, dropout_p=call.dropout_p, precision=precision
        )
    if choices.sparsity.name in ("tiles", "top_blocks"):
        raise ValueError(f"{choices.sparsity.name} needs the whole video; under context parallelism use another mask")
    if not sparsity.is_dense and (tokens := sum(Shards.of(call).keys)) != place.video.tokens:
        raise ValueError(f"the ranks have {tokens} tokens; a sparse mask needs them to be the {place.video.grid} alone")
    pattern = sparsity.arrange_without_data(place.video, place.video.tokens, call.q.device).mask
    out: Tensor = attend_shards(call, precision, pattern)[0]
    return out
