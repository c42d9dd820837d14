"""The arithmetic of the 8-bit kernels in plain PyTorch, for one sequence."""

import math

import torch
from torch.nn.functional import pad

TILE = 128
TOP_BYTE = 120
LOG2_OF_TOP = 8.0575  # of 256, and of the chords' mean excess


def scale_for(reach, largest):
    return (reach / largest).clamp(min=2.0**-120)


def in_tiles(tensor, axis):
    """The axis becomes tiles and columns. A short last tile fills its last columns, behind zeros."""
    moved = tensor.movedim(axis, -1)
    whole = (moved.shape[-1] - 1) // TILE * TILE
    last = pad(moved[..., whole:], (whole + TILE - moved.shape[-1], 0))
    return torch.cat([moved[..., :whole], last], -1).movedim(-1, axis).unflatten(axis, (-1, TILE))


def attention(q, k, v, visible=None, has_fp8=True):
    """`out` and `lse` of `[S, H, D]` tensors, where `visible` is `[Sq, Sk]`. Without FP8, P and V are exact."""
    scale, group = q.shape[-1] ** -0.5, q.shape[1] // k.shape[1]
    q = q.float().transpose(0, 1)
    k, v = (tensor.float().transpose(0, 1).repeat_interleave(group, 0) for tensor in (k, v))
    visible = q.new_ones(q.shape[1], k.shape[1], dtype=torch.bool) if visible is None else visible.to(q.device)

    k_mean, v_mean = k.mean(1, keepdim=True), v.mean(1, keepdim=True)
    v_mean = v_mean.masked_fill(v_mean.abs() < (v.amax(1, keepdim=True) - v.amin(1, keepdim=True)) / 128, 0)
    q_scales = scale_for(q.abs().amax(-1, keepdim=True), 127)
    v_scales = scale_for((v - v_mean).abs().amax(1, keepdim=True), 448)
    keys = in_tiles(k - k_mean, 1).unflatten(2, (16, 4, 2))  # a thread scores two keys of every eight
    k_scales = scale_for(keys.abs().amax((2, 4, 5), keepdim=True), 127)
    values = in_tiles(((v - v_mean) / v_scales).clamp(-448, 448), 1).to(torch.float8_e4m3fn).float()

    products = torch.einsum("hqd,htcd->hqtc", (q / q_scales).round(), (keys / k_scales).round().flatten(2, 4))
    column_scales = k_scales.expand_as(keys)[..., 0].flatten(2)
    eighths = products * (q_scales[..., None] * column_scales[:, None] * (8 * scale / math.log(2)))
    eighths = eighths.masked_fill(~in_tiles(visible, 1), -math.inf)
    mean_scores = scale * (q * k_mean).sum(-1, keepdim=True)
    if not has_fp8:
        scores = eighths.flatten(2) * (math.log(2) / 8)
        out = scores.softmax(-1).nan_to_num(0) @ in_tiles(v, 1).flatten(1, 2)
        return out.transpose(0, 1), (scores.logsumexp(-1) + mean_scores[..., 0]).transpose(0, 1)
    tops = eighths.amax(-1, keepdim=True).ceil()
    steps = (eighths - tops + TOP_BYTE).nan_to_num(0).round().clamp(min=0)
    anchors = tops.amax(2, keepdim=True)
    weights = steps.byte().view(torch.float8_e4m3fn).float() * ((tops - anchors) / 8).exp2().nan_to_num(0)

    sums = weights.sum((2, 3))[..., None]
    out = torch.where(sums > 0, torch.einsum("hqtc,htcd->hqd", weights, values) / sums * v_scales + v_mean, 0)
    lse = (anchors[..., 0] / 8 + sums.log2() - LOG2_OF_TOP) * math.log(2) + mean_scores
    return out.transpose(0, 1), lse[..., 0].transpose(0, 1)
