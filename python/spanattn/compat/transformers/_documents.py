"""Finding packed documents: which layers hold them, and where they begin."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

# Parts of a model that have a vocabulary, but whose tokens are not the text's.
_OTHER_PARTS = ("AudioConfig", "DepthConfig", "DepthDecoderConfig", "QFormerConfig", "VisionEncoderConfig")


def reads_text(module: nn.Module) -> bool:
    """A model hands its keywords to all its parts, so an image or audio tower is given the text's offsets too."""
    config = module.config
    if not hasattr(config, "vocab_size") or type(config).__name__.endswith(_OTHER_PARTS):
        return False
    is_audio = hasattr(config, "conv_dim") or hasattr(config, "num_mel_bins")
    # Some decoders share a config with their image tower.
    return not is_audio and (getattr(module, "is_causal", False) or not hasattr(config, "image_size"))


def joins_two_texts(module: nn.Module) -> bool:
    """Whether the layer attends from one sequence to another, or belongs to a model that does."""
    is_cross = "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False)
    return bool(is_cross or getattr(module.config, "is_encoder_decoder", False))


def require_cover(layer: str, offsets: Tensor, tokens: int, valid: Tensor | None) -> None:
    """Offsets that leave tokens out were counted before the model added some. On a GPU this fails without a wait."""
    token = torch.arange(tokens, device=offsets.device)
    is_left_out = (token < offsets[0]) | (token >= offsets[-1])
    if valid is not None:
        is_left_out = is_left_out & valid.flatten().to(offsets.device)
    message = f"{layer} got cu_seq_lens_q that do not span its tokens; count padding and any that the model adds"
    torch._assert_async(~is_left_out.any() & (offsets[-1] <= tokens), message)


def restarts(positions: Tensor, valid: Tensor | None) -> Tensor:
    """The tokens at a row's lowest position, in rows that return to it from a higher one.

    Positions that only linger at the lowest, as they do over left padding, are one document.
    """
    valid = torch.ones_like(positions, dtype=torch.bool) if valid is None else valid
    lowest = torch.where(valid, positions, positions.amax()).amin(1, keepdim=True)
    is_lowest = (positions == lowest) & valid
    has_risen = (valid & ~is_lowest).cumsum(1) > 0
    return is_lowest & (is_lowest & has_risen).any(1, keepdim=True)


def chunk_starts(starts: Tensor, valid: Tensor | None, chunk: int) -> Tensor:
    """Every `chunk`th token of each document. A row's first document begins after its left padding."""
    token = torch.arange(starts.shape[1], device=starts.device)
    begin = torch.where(starts, token, 0).cummax(1).values
    if valid is not None:
        begin = begin.maximum(valid.int().argmax(1, keepdim=True))
    return (token - begin) % chunk == 0


def offsets_of(starts: Tensor, restarts: int | None) -> Tensor:
    """Over the rows laid end to end. `restarts` counts the starts after the rows' first tokens.

    If it is unknown, each token gets a sequence, and the spare ones are empty.
    """
    marks = pad(pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True)
    offsets = torch.where(marks, torch.arange(len(marks), device=marks.device), len(marks) - 1).sort().values
    return offsets if restarts is None else offsets[: len(starts) + restarts + 1]
