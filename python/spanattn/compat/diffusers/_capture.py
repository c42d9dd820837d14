"""Saves the q, k and v of a video pipeline, for `spanattn bench --inputs`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spanattn.compat.diffusers._stand_ins import Call
from spanattn.compat.diffusers._watch import Place, Watch, models_of, need_scheduler
from spanattn.masks import _integer


@contextmanager
def capture(
    pipe: Any, path: str | PathLike[str], *, steps: Iterable[int] = (0,), layers: Iterable[int] = (0,)
) -> Iterator[None]:
    """Writes a new safetensors file of the self-attention inputs that the pipeline makes inside this context.

    It keeps the first batch row of the first call of each step and layer, with the video before the unpadded text.
    """
    from safetensors.torch import save_file

    steps, layers = [_integer("steps", n) for n in steps], [_integer("layers", n) for n in layers]
    missing, models, file = {(step, layer) for step in steps for layer in layers}, models_of(pipe), Path(path)
    if not missing:
        raise ValueError("steps or layers is empty, which leaves nothing to capture")
    if steps != [0]:
        need_scheduler(pipe, "steps")
    tensors: dict[str, Tensor] = {}
    grids: dict[str, str] = {}

    def keep(call: Call, place: Place) -> None:
        if (place.step, place.layer) in missing:
            missing.remove((place.step, place.layer))
            name, order = f"step{place.step}.layer{place.layer}", _tokens_to_keep(call, place)
            tensors.update(
                {f"{name}.{role}": t.detach()[:1, order].cpu() for role, t in zip("qkv", call[:3], strict=True)}
            )
            grids[f"{name}.grid"] = ",".join(map(str, place.video.grid))

    with ExitStack() as stack:
        file.touch(exist_ok=False)  # fails now, and not after a long run
        stack.callback(lambda: None if tensors else file.unlink())
        stack.callback(lambda: save_file({n: t.contiguous() for n, t in tensors.items()}, file, grids))
        for model in models:
            stack.callback(Watch(model, pipe if hasattr(pipe, "scheduler") else None, keep).remove)
        yield
    if missing:
        step, layer = min(missing)
        raise ValueError(f"the pipeline never reached layer {layer} of step {step}; {len(grids)} others were saved")


def _tokens_to_keep(call: Call, place: Place) -> Tensor:
    if call.parallel_config is not None:
        raise ValueError("under context parallelism a rank has only some of the tokens; capture on one device")
    text = call.q.shape[1] - place.video.tokens
    order = torch.arange(call.q.shape[1], device=call.q.device).roll(-text if place.video.text_is_first else 0)
    if (cells := call.cells()) is None:
        return order
    seen = cells[0, 0, 0] if cells.dtype == torch.bool else cells[0, 0, 0] > torch.finfo(cells.dtype).min
    return order[seen.expand(len(order))[order]]
