"""Plain attention and plain mask formulas. Nothing here imports the package.

A mask is a boolean tensor on the host that broadcasts to `[B, H, Sq, Sk]`. A rule is a function of one sequence's two
lengths that gives its cells: `causal(3, 5)` is a mask, and `packed(cu, cu, t, t, causal)` applies it in each sequence.
"""

import math
from itertools import pairwise, product

import torch


def attention(q, k, v, visible=None, *, scale=None, softcap=0.0, bias=None, sinks=None, dropout_factor=None):
    """`out` and `lse` of `[(B), S, H, D]` tensors, in their dtype and on their device. Differentiable."""
    if q.dim() == 3:
        options = {"scale": scale, "softcap": softcap, "bias": bias, "sinks": sinks, "dropout_factor": dropout_factor}
        return tuple(result[0] for result in attention(q[None], k[None], v[None], visible, **options))
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores)
    if visible is not None:
        scores = scores.masked_fill(~visible.to(q.device), -math.inf)
    keyless = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(keyless, 0)
    if sinks is not None:
        columns = torch.atleast_2d(sinks).to(scores).T[None, :, None, :]
        scores = torch.cat([scores, columns.expand(*scores.shape[:3], -1)], 3)
    weights = scores.softmax(3)[..., : k.shape[1]].masked_fill(keyless, 0)
    if dropout_factor is not None:
        weights = weights * dropout_factor.to(weights)
    lse = scores.logsumexp(3).masked_fill(keyless[..., 0], -math.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse.transpose(1, 2)


def everything(q_len, k_len):
    return torch.ones(q_len, k_len, dtype=torch.bool)


def offset(q_len, k_len):
    """`j - (i + Sk - Sq)`."""
    return torch.arange(k_len)[None, :] - (torch.arange(q_len)[:, None] + k_len - q_len)


def causal(q_len, k_len):
    return offset(q_len, k_len) <= 0


def causal_top_left(q_len, k_len):
    return everything(q_len, k_len).tril()


def window(left, right):
    """The rule of that window."""

    def rule(q_len, k_len):
        cells = offset(q_len, k_len)
        return (cells >= (-q_len - k_len if left is None else -left)) & (cells <= (q_len if right is None else right))

    return rule


def packed(cu_q, cu_k, q_len, k_len, rule=everything):
    cells = torch.zeros(1, 1, q_len, k_len, dtype=rule(0, 0).dtype)
    for (q_begin, q_end), (k_begin, k_end) in zip(pairwise(cu_q), pairwise(cu_k), strict=True):
        cells[0, 0, q_begin:q_end, k_begin:k_end] = rule(q_end - q_begin, k_end - k_begin)
    return cells


def padded(q_lens, k_lens, q_len, k_len, rule=everything):
    return torch.cat([packed([0, a], [0, b], q_len, k_len, rule) for a, b in zip(q_lens, k_lens, strict=True)])


def spans(q_ranges, k_ranges, kinds, q_len, k_len):
    cells = torch.zeros(q_len, k_len, dtype=torch.bool)
    for (q_begin, q_end), (k_begin, k_end), kind in zip(q_ranges, k_ranges, kinds or [0] * len(q_ranges), strict=True):
        i, j = torch.arange(q_begin, q_end)[:, None], torch.arange(k_begin, k_end)[None, :]
        kept = everything(q_end - q_begin, k_end - k_begin)
        if kind in (1, 3):
            kept &= j - k_end <= i - q_end
        if kind in (2, 3):
            kept &= j - k_begin >= i - q_begin
        cells[q_begin:q_end, k_begin:k_end] |= kept
    return cells


def blocks(keep, block_queries, block_keys, q_len, k_len):
    return keep.cpu().repeat_interleave(block_queries, -2).repeat_interleave(block_keys, -1)[..., :q_len, :k_len]


def original_neighborhood(tokens, frames):
    """The kept blocks of 128 tokens."""
    index = torch.arange(math.ceil(tokens / 128))
    i, j, a = index[:, None], index[None, :], math.ceil(tokens // frames / 128)
    keep = (j <= a) | (i // a == j // a)
    for n in range(1, frames):
        width = a / 2 if n == 1 else a / 8
        keep |= (n * a - width < (i - j).abs()) & ((i - j).abs() <= n * a + width)
    return keep


def current_neighborhood(tokens, frames, coefficient, min_width=1.0):
    """The kept blocks of 128 tokens. The rule is defined in float32."""
    index = torch.arange(math.ceil(tokens / 128), dtype=torch.float32)
    x, y, a = index[:, None], index[None, :], tokens / frames / 128
    near = torch.zeros(len(index), len(index), dtype=torch.bool)
    for m in range(frames):
        width = max(min_width, coefficient[m] * a) if m < len(coefficient) else min_width
        near |= ((x // a + m) * a <= y) & (y <= (x // a + m + 1) * a) & ((y - x - m * a).abs() <= width)
    return (y <= a) | near | near.T


def radial(tokens, frames):
    """The kept blocks of 128 tokens, counted from the cells of each pair of frames."""
    count, size = math.ceil(tokens / 128), tokens // frames
    keep, own_blocks = torch.zeros(count, count, dtype=torch.bool), math.ceil(size / 128)
    for a, b in product(range(frames), repeat=2):
        decay = 2 ** (size.bit_length() - abs(a - b).bit_length())
        reach = size if b == 0 or a == b else size // 2 if abs(a - b) == 1 else max(128, decay / 5)
        if b == 0 or decay >= 128 or abs(a - b) % (128 // decay) == 0:
            i, j = (torch.arange(128 * own_blocks) - n * size % 128 for n in (a, b))
            cells = ((i[:, None] - j).abs() <= reach) & ((i >= 0) & (i < size))[:, None] & (j >= 0) & (j < size)
            readers = cells.view(own_blocks, 128, own_blocks, 128).sum(1)
            rows, columns = (slice(n * size // 128, n * size // 128 + own_blocks) for n in (a, b))
            keep[rows, columns] |= 5 * (3 * readers > 128).sum(2) > 3 * (readers > 0).sum(2)
    keep[~keep.diagonal()] = keep[tokens // 128 :] = keep[:, tokens // 128 :] = True
    return keep


def tiles(grid, window, tile):
    """The cells, for tokens in their first order."""
    cells = torch.ones(math.prod(grid), math.prod(grid), dtype=torch.bool)
    for places, size, width, side in zip(
        torch.cartesian_prod(*map(torch.arange, grid)).T, grid, window, tile, strict=True
    ):
        count, seen = math.ceil(size / side), math.ceil(min(width, size) / side)
        first = (places // side - seen // 2).clamp(0, count - seen)[:, None]
        cells &= (first <= places // side) & (places // side < first + seen)
    return cells


def block_scores(q, k, block_queries, block_keys):
    """The products of the blocks' means in float64, `[(B), H, query blocks, key blocks]`."""
    queries, keys = (
        torch.stack([block.mean(-3) for block in tensor.detach().cpu().double().split(size, -3)], -2)
        for tensor, size in ((q, block_queries), (k, block_keys))
    )
    return queries @ keys.repeat_interleave(q.shape[-2] // k.shape[-2], -3).mT


def video_cells(name, options, grid, q, k, text_is_first=False):
    """The cells of a video mask by its name, with dense text beside the video. q and k are `[B, S, H, D]`."""
    video, tokens = math.prod(grid), q.shape[1]
    own = slice(tokens - video, None) if text_is_first else slice(video)
    cells = torch.ones(len(q), q.shape[2], tokens, tokens, dtype=torch.bool)
    if name == "tiles":
        cells[..., own, own] = tiles(grid, **options)
    elif name == "top_blocks":
        scores = block_scores(q[:, own], k[:, own], 128, 128)
        best = scores.topk(max(1, int(options.get("keep", 0.2) * scores.shape[-1]))).indices
        cells[..., own, own] = blocks(torch.zeros_like(scores).scatter(-1, best, 1).bool(), 128, 128, video, video)
    elif name != "dense":
        coefficient = list(options.get("coefficient", [1.0, 0.5, 0.056]))
        keep = radial(video, grid[0]) if name == "radial" else current_neighborhood(video, grid[0], coefficient)
        cells[..., own, own] = blocks(keep, 128, 128, video, video)
    return cells


def philox(counter, key, rounds=7):
    """Philox4x32 on Python's integers."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(rounds):
        (high_0, low_0), (high_1, low_1) = divmod(0xD2511F53 * a, 2**32), divmod(0xCD9E8D57 * c, 2**32)
        a, b, c, d = high_1 ^ b ^ low, low_1, high_0 ^ d ^ high, low_0
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return a, b, c, d


def dropout_keeps(seed, p, sequence, head, i, j):
    counter = (j // 16 * 4 + j % 8 // 2, i // 16 * 8 + i % 8, head, sequence)
    word = philox(counter, (seed % 2**32, seed // 2**32 % 2**32))[2 * (j % 16 // 8) + i % 16 // 8]
    return (word // 65536 if j % 2 else word % 65536) >= round(p * 65536)
