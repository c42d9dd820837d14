"""The sparse masks that a video model's user chooses by name, applied to video tokens and the text beside them."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spanattn import attention, masks
from spanattn._runtime.options import PRECISIONS, Precision
from spanattn.compat._masks import both
from spanattn.masks import Mask, _integer
from spanattn.masks._dense_tail import with_dense_tail

Grid = tuple[int, int, int]  # frames, height and width, in tokens

# Each mask's options, with their defaults.
MASKS: dict[str, dict[str, Any]] = {
    "dense": {},
    "neighborhood": {"coefficient": (1.0, 0.5, 0.056), "min_width": 1.0},
    "radial": {},
    "tiles": {"window": (24, 24, 24), "tile": (6, 8, 8)},
    "top_blocks": {"keep": 0.2, "block_size": 128},
}
# The native kernels' limit. Larger heads belong to autoencoders, and PyTorch runs them faster than `portable` would.
LARGEST_HEAD = 256


class Video(NamedTuple):
    """The tokens beyond the grid are text, which sees and is seen by all."""

    grid: Grid
    text_is_first: bool = False

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


class Arrangement(NamedTuple):
    mask: Mask | None
    order: Tensor | None  # of the tokens that the mask is for; None leaves them as they are


@dataclass(frozen=True)
class Sparsity:
    name: str
    options: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(name: str, options: Mapping[str, Any] | None = None) -> "Sparsity":
        if not isinstance(name, str) or name not in MASKS:
            raise ValueError(f"mask is {name!r}; it must be one of {', '.join(map(repr, MASKS))}")
        given = {key: _hashable(value) for key, value in (options or {}).items()}
        if unknown := given.keys() - MASKS[name].keys():
            raise ValueError(f"{name} has no option {min(unknown)!r}; it has {', '.join(MASKS[name]) or 'none'}")
        sparsity = Sparsity(name, tuple((MASKS[name] | given).items()))
        token = torch.zeros(1, 1, 1, 1, dtype=torch.float32, device="cpu")
        sparsity.arrange(token, token, Video((1, 1, 1)))  # a bad value raises now, and not in the first sparse step
        return sparsity

    @staticmethod
    def parse(text: str) -> "Sparsity":
        """From a name, or a call such as `top_blocks(keep=0.1)`. The text is never run."""
        try:
            match ast.parse(text.strip(), mode="eval").body:
                case ast.Call(ast.Name(name), [], keywords):
                    options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                case ast.Name(name):
                    options = {}
                case _:
                    raise SyntaxError
        except (SyntaxError, ValueError):
            raise ValueError(f"cannot read {text!r}; write a mask as in top_blocks(keep=0.1)") from None
        return Sparsity.of(name, options)

    def __str__(self) -> str:
        changed = [f"{key}={value}" for key, value in self.options if value != MASKS[self.name][key]]
        return f"{self.name}({', '.join(changed)})" if changed else self.name

    @property
    def is_dense(self) -> bool:
        return self.name == "dense"

    def arrange(self, q: Tensor, k: Tensor, video: Video) -> Arrangement:
        """For `[B, S, H, D]` tensors."""
        tokens = q.shape[1]
        if k.shape[1] != tokens or tokens < video.tokens:
            raise ValueError(
                f"there are {tokens} queries and {k.shape[1]} keys; "
                f"a video of {video.grid} tokens needs equally many, and at least {video.tokens}"
            )
        kept = self.arrange_without_data(video, tokens, q.device)
        if self.name != "top_blocks":
            return kept
        own = slice(tokens - video.tokens, None) if video.text_is_first else slice(video.tokens)
        chosen = masks.top_blocks(q[:, own], k[:, own], **dict(self.options))
        return kept._replace(mask=with_dense_tail(chosen, video.tokens, tokens))

    def arrange_without_data(self, video: Video, tokens: int, device: torch.device) -> Arrangement:
        """Every layer and step gets the same one, and so shares its plan."""
        return Arrangement(None, None) if self.is_dense else _arrangement(self, video, tokens, device)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        video: Video,
        cells: Tensor | None = None,
        *,
        scale: float | None = None,
        dropout_p: float = 0.0,
        precision: Precision = "full",
    ) -> Tensor:
        """`cells` is the model's own mask, with four axes. It applies as well."""
        mask, order = self.arrange(q, k, video)
        if order is not None:
            q, k, v = (tensor.index_select(1, order) for tensor in (q, k, v))
            for axis in (2, 3):
                cells = cells if cells is None or cells.shape[axis] == 1 else cells.index_select(axis, order)
        mask = both(mask, None if cells is None else masks.dense(cells))
        out = attention(q, k, v, mask, scale=scale, dropout_p=dropout_p, precision=precision)
        return out if order is None else torch.empty_like(out).index_copy_(1, order, out)


DENSE = Sparsity("dense", ())


@dataclass(frozen=True)
class Choices:
    """What a user asks of a whole model."""

    sparsity: Sparsity
    precision: Precision
    dense_steps: int
    dense_layers: int

    def __post_init__(self) -> None:
        check_precision(self.precision)
        for name in ("dense_steps", "dense_layers"):
            if (count := _integer(name, getattr(self, name))) < 0:
                raise ValueError(f"{name} is {count}; it must not be negative")

    @property
    def counts_steps(self) -> bool:
        return self.dense_steps > 0 and not self.sparsity.is_dense

    def sparsity_at(self, step: int, layer: int) -> Sparsity:
        return DENSE if step < self.dense_steps or layer < self.dense_layers else self.sparsity


def check_precision(precision: Precision) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; this version has {', '.join(PRECISIONS)}")


def neighborhood(tokens: int, frames: int, coefficient: tuple[float, ...] | None, min_width: float) -> Mask:
    """A short video has no frames as far apart as the later coefficients are for."""
    return masks.neighborhood(tokens, frames, coefficient=coefficient and coefficient[:frames], min_width=min_width)


def _hashable(value: Any) -> Any:
    plain = value.tolist() if hasattr(value, "tolist") else value
    return tuple(plain) if isinstance(plain, list) else plain


@lru_cache(maxsize=16)
@torch.inference_mode(False)  # a later call may need gradients
def _arrangement(sparsity: Sparsity, video: Video, tokens: int, device: torch.device) -> Arrangement:
    """The masks' blocks start at token 0, so text that comes first is moved behind the video."""
    options = dict(sparsity.options)
    mask = order = None
    if sparsity.name == "neighborhood":
        mask = neighborhood(video.tokens, video.grid[0], **options)
    elif sparsity.name == "radial":
        mask = masks.radial(video.tokens, video.grid[0])
    elif sparsity.name == "tiles":
        mask, order = masks.tiles(video.grid, **options)
    text = tokens - video.tokens
    if order is not None or (text and video.text_is_first):
        positions = torch.arange(tokens, device="cpu").roll(-text if video.text_is_first else 0)
        if order is not None:
            positions[: video.tokens] = positions[order]
        order = positions.to(device)  # it waits, so that any stream may read it
    return Arrangement(None if mask is None else with_dense_tail(mask, video.tokens, tokens), order)
