"""Under `spanattn run`, a model that is given no implementation of attention takes ours in the place of `sdpa`."""

from typing import Any

from spanattn.compat.transformers import register


def make_default() -> None:
    from transformers.modeling_utils import PreTrainedModel

    if (choose := getattr(PreTrainedModel, "get_correct_attn_implementation", None)) is None:  # before 4.54
        return

    def choose_ours(model: Any, requested_attention: str | None, *arguments: Any, **keywords: Any) -> Any:
        register()  # not before, since it imports modules that may themselves be waiting for this one
        chosen = choose(model, requested_attention, *arguments, **keywords)
        is_ours = requested_attention is None and chosen == "sdpa" and model._supports_attention_backend
        return "spanattn" if is_ours else chosen

    PreTrainedModel.get_correct_attn_implementation = choose_ours  # type: ignore[method-assign, assignment]
