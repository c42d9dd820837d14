"""Between padded batches and packed tokens. Unpadding waits for the device, as its result's size depends on values."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, but for `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_copy_(0, indices.long(), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """`[T, ...]` as `[batch, seqlen, ...]`."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens that either mask marks, their indices, offsets and longest length, and `attention_mask`'s counts."""
    _check_mask("attention_mask", attention_mask, hidden_states)
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    indices, offsets, longest = describe_padding(kept, kept.sum(1))
    return _tokens(hidden_states, indices), indices, offsets, longest, used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of the mask lists the lengths of that row's documents, and then zeros."""
    _check_mask("attention_mask_in_length", attention_mask_in_length, hidden_states)
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    indices, offsets, longest = describe_padding(kept, lengths[lengths != 0])
    return _tokens(hidden_states, indices), indices, offsets, longest


def describe_padding(kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, int]:
    """The flat indices of the kept tokens, and the offsets and longest length of the sequences that they form."""
    lengths = pad(lengths, (1, 0))
    return kept.flatten().nonzero().flatten(), lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def _tokens(hidden_states: Tensor, indices: Tensor) -> Tensor:
    return index_first_axis(hidden_states.flatten(0, 1), indices.to(hidden_states.device))


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(f"{name} has shape {list(mask.shape)}; it must be {list(hidden_states.shape[:2])}")
