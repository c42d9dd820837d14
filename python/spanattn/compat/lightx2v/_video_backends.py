"""The back ends whose mask follows from a video's number of frames."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from spanattn import masks
from spanattn.compat._masks import reused
from spanattn.compat._video import MASKS, neighborhood
from spanattn.compat.lightx2v._backends import _Weightless, attend
from spanattn.masks import Mask, _integer

_neighborhood, _radial = reused(neighborhood), reused(masks.radial)


def _frames_of_grid(grid_sizes: Any) -> int:
    """Of one grid, or of one for each batch row."""
    sizes = grid_sizes.tolist() if hasattr(grid_sizes, "tolist") else grid_sizes
    is_nested = isinstance(sizes, Sequence) and len(sizes) > 0 and isinstance(sizes[0], Sequence)
    grids = sizes if is_nested else [sizes]
    if any(not isinstance(grid, Sequence) or len(grid) != 3 or grid[0] != grids[0][0] for grid in grids):
        raise ValueError(f"grid_sizes is {sizes!r}; it must be (frames, height, width), with one number of frames")
    return _integer("grid_sizes[0]", grids[0][0])


def _frames_of_config(config: Mapping[str, Any]) -> int | None:
    length, stride, patch = config.get("target_video_length"), config.get("vae_stride"), config.get("patch_size")
    if length is None or not isinstance(stride, Sequence):
        return None
    # One number is a patch's height and width.
    patch_frames = patch[0] if isinstance(patch, Sequence) else config.get("patch_size_t") or 1
    return int(((length - 1) // stride[0] + 1) // patch_frames)


class VideoAttnWeight(_Weightless):
    """Settings are attributes, of the class or of one instance. What a call brings comes before them."""

    attnmap_frame_num: int | None = None
    _default_frames: int | None = None
    _model_config: Mapping[str, Any] | None = None  # read at each call, as LightX2V edits it between requests

    @classmethod
    def configure(cls, config: Mapping[str, Any]) -> None:
        cls._model_config = config

    def apply(self, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """As `DenseAttnWeight.apply`, over as many keys as queries. `grid_sizes` is (frames, height, width)."""
        return attend(self.pattern(q.shape[-3], kwargs), self.precision, q, k, v, *args, **kwargs)

    def pattern(self, tokens: int, context: Mapping[str, Any]) -> Mask:
        """LightX2V configures only its own classes, but passes its scheduler, which holds the config."""
        config, grid_sizes = getattr(context.get("scheduler"), "config", None) or {}, context.get("grid_sizes")
        return self._mask(tokens, self._frames(config) if grid_sizes is None else _frames_of_grid(grid_sizes), config)

    def _mask(self, tokens: int, frames: int, config: Mapping[str, Any]) -> Mask:
        raise NotImplementedError

    def _frames(self, config: Mapping[str, Any]) -> int:
        frames = self.attnmap_frame_num
        if frames is None:
            frames = _frames_of_config(config) or _frames_of_config(self._model_config or {}) or self._default_frames
        if frames is None:
            raise ValueError(
                "the call has no grid_sizes, and attnmap_frame_num is not set; set it, "
                "or pass register() a config with target_video_length and vae_stride"
            )
        return _integer("attnmap_frame_num", frames)


class OriginalNbhdAttnWeight(VideoAttnWeight):
    """The original neighbourhood rule."""

    name = "spanattn_nbhd_original"
    _default_frames = 21

    def _mask(self, tokens: int, frames: int, config: Mapping[str, Any]) -> Mask:
        return _neighborhood(tokens, frames, None, 1.0)


class NbhdAttnWeight(VideoAttnWeight):
    """The current neighbourhood rule."""

    name = "spanattn_nbhd"
    coefficient: Sequence[float] = MASKS["neighborhood"]["coefficient"]
    min_width: float = MASKS["neighborhood"]["min_width"]

    def _mask(self, tokens: int, frames: int, config: Mapping[str, Any]) -> Mask:
        setting = (config or self._model_config or {}).get("nbhd_attn_setting") or {}
        if unknown := setting.keys() - MASKS["neighborhood"].keys():
            raise ValueError(f"nbhd_attn_setting holds {sorted(unknown)}; it takes coefficient and min_width")
        coefficient = tuple([float(width) for width in setting.get("coefficient", self.coefficient)])
        return _neighborhood(tokens, frames, coefficient, float(setting.get("min_width", self.min_width)))


class RadialAttnWeight(VideoAttnWeight):
    name = "spanattn_radial"

    def _mask(self, tokens: int, frames: int, config: Mapping[str, Any]) -> Mask:
        return _radial(tokens, frames)
