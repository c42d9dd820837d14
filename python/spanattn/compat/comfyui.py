"""A ComfyUI node that runs one model's attention on spanattn. `spanattn comfyui` installs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch._compile import _disable_dynamo

from spanattn import attention, masks
from spanattn._runtime.options import PRECISIONS, Precision
from spanattn.compat._video import LARGEST_HEAD, MASKS, Choices, Sparsity, Video

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_KEY = "spanattn"  # of our wrapper, and of a pass in `transformer_options`
_OVERRIDE = "optimized_attention_override"
_WAN = ("WanModel", "VaceWanModel", "CameraWanModel")
_VIDEO_MODELS = (*_WAN, "HunyuanVideo")
# Conditions that add tokens to the video's.
_EXTRA_LATENTS = ("ref_latent", "reference_latent", "time_dim_concat")
_WAN_IMAGE_TOKENS = 257


@dataclass
class _Pass:
    """One call of the model."""

    video: Video | None  # None if no layer is sparse
    step: int = 0
    has_text: bool = False  # in self-attention
    calls: int = 0
    layers: int = 0


class _Patch:
    def __init__(self, choices: Choices, previous: Callable[..., Tensor] | None) -> None:
        self._choices, self._has_run = choices, False
        self.previous: Callable[..., Tensor] | None = previous.previous if isinstance(previous, _Patch) else previous

    def around_model(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: object,
        context: Tensor | None,
        control: object,
        options: dict[str, Any],
        **conditions: Any,
    ) -> Any:
        model = executor.class_obj.diffusion_model
        own = _Pass(None) if self._choices.sparsity.is_dense else _pass_of(model, x, context, conditions)
        if self._choices.counts_steps:
            # Some samplers also call the model between two steps' sigmas.
            own.step = max(0, int((options["sample_sigmas"].to(t) >= t.max() * 0.9999).sum()) - 1)
        result = executor(x, t, c_concat, context, control, {**options, _KEY: own}, **conditions)
        if own.video is not None and own.calls and own.layers <= self._choices.dense_layers:
            raise ValueError(
                f"{own.layers} attention layers have the tokens of a {own.video.grid} video, and dense_layers is "
                f"{self._choices.dense_layers}, which leaves none for {self._choices.sparsity}"
            )
        self._has_run |= own.calls > 0  # later, a cache may stand in for the whole model
        if not self._has_run:
            raise RuntimeError(f"{type(model).__name__} never called spanattn: it ignores or replaces the override")
        return result

    @_disable_dynamo
    def __call__(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if (out := self._attend(*args, **kwargs)) is not None:
            return out
        return func(*args, **kwargs) if self.previous is None else self.previous(func, *args, **kwargs)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: object = None,  # our scores and sums are float32 anyway
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        *,
        transformer_options: dict[str, Any],
        scale: float | None = None,
        low_precision_attention: bool = True,
        **_others: object,
    ) -> Tensor | None:
        """None leaves the call to the attention that would have run."""
        own = transformer_options.get(_KEY) or _Pass(None)
        own.calls += 1
        size = q.shape[-1] if skip_reshape else q.shape[-1] // heads
        if size > LARGEST_HEAD:
            return None
        q, k, v = (t.transpose(1, 2) if skip_reshape else t.unflatten(-1, (-1, size)) for t in (q, k, v))
        if mask is not None and mask.dim() < 4:
            mask = mask.view(-1, 1, *mask.shape[-2:])
        precision: Precision = self._choices.precision if low_precision_attention else "full"
        if own.video is None:
            if not self._choices.sparsity.is_dense:
                return None
            out = attention(q, k, v, None if mask is None else masks.dense(mask), scale=scale, precision=precision)
        else:
            text = q.shape[1] - own.video.tokens
            if k.shape[1] != q.shape[1] or not (text > 0 if own.has_text else text == 0):
                return None
            sparsity = self._choices.sparsity_at(own.step, own.layers)
            own.layers += 1
            out = sparsity.attend(q, k, v, own.video, mask, scale=scale, precision=precision)
        return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)


def _need_video_model(model: Any) -> None:
    if type(model).__name__ not in _VIDEO_MODELS or len(model.patch_size) != 3:
        raise ValueError(
            f"{type(model).__name__} takes only the dense mask; the others are for videos of {', '.join(_VIDEO_MODELS)}"
        )


def _pass_of(model: Any, x: Tensor, context: Tensor | None, conditions: dict[str, Any]) -> _Pass:
    if extra := [name for name in _EXTRA_LATENTS if conditions.get(name) is not None]:
        raise ValueError(f"{extra[0]} adds tokens that the sparse masks have no place for; use the dense mask")
    frames, height, width = (-(-size // patch) for size, patch in zip(x.shape[2:], model.patch_size, strict=True))
    if hasattr(model, "double_blocks"):  # HunyuanVideo, whose text moved to the front when that flag was removed
        is_flipped = getattr(model.double_blocks[0], "flipped_img_txt", False)
        return _Pass(Video((frames, height, width), text_is_first=not is_flipped), has_text=True)
    video = Video((frames, height, width))
    if context is not None and video.tokens in (context.shape[1], _WAN_IMAGE_TOKENS, 2 * _WAN_IMAGE_TOKENS):
        return _Pass(None)  # its cross-attention would look like self-attention, and so few tokens gain nothing
    return _Pass(video)


class SpanattnAttention:
    DESCRIPTION = "Runs this model's attention on spanattn, with a sparse video mask and 8 bits if you choose them."
    CATEGORY = "model_patches"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def count(things: str) -> tuple[str, dict[str, Any]]:
            return "INT", {"default": 0, "min": 0, "max": 10000, "tooltip": f"The first {things} without the mask."}

        required = {
            "model": ("MODEL",),
            "mask": (list(MASKS), {"tooltip": "All but dense are approximate, and are for Wan and HunyuanVideo."}),
            "precision": (list(PRECISIONS), {"tooltip": "8bit is faster, and approximate."}),
            "dense_steps": count("steps"),
            "dense_layers": count("layers"),
        }
        options = ("STRING", {"default": "", "tooltip": "Keywords for the mask, such as keep=0.1 for top_blocks."})
        return {"required": required, "optional": {"mask_options": options}}

    def patch(
        self, model: Any, mask: str, precision: Precision, dense_steps: int, dense_layers: int, mask_options: str = ""
    ) -> tuple[Any]:
        choices = Choices(Sparsity.parse(f"{mask}({mask_options})"), precision, dense_steps, dense_layers)
        if not choices.sparsity.is_dense:
            _need_video_model(model.get_model_object("diffusion_model"))
        clone = model.clone()
        options = clone.model_options.setdefault("transformer_options", {})
        options[_OVERRIDE] = patch = _Patch(choices, options.get(_OVERRIDE))
        clone.remove_wrappers_with_key("apply_model", _KEY)
        clone.add_wrapper_with_key("apply_model", _KEY, patch.around_model)
        return (clone,)


NODE_CLASS_MAPPINGS = {"SpanattnAttention": SpanattnAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"SpanattnAttention": "spanattn attention"}
