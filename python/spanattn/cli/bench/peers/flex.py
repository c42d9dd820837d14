"""FlexAttention at its best: compiled for the row's own sizes, and told which blocks need no masking."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spanattn.cli.bench.patterns import BLOCK, Band, Blocks
from spanattn.cli.bench.peers.limits import refuse_if, require_half_on_gpu
from spanattn.cli.bench.peers.pytorch import heads_first, tokens_first
from spanattn.cli.bench.problem import Contender, Problem, Unsupported
from spanattn.masks._function._block_lists import block_lists

if TYPE_CHECKING:  # importing it loads the compiler, which takes seconds
    from torch.nn.attention.flex_attention import BlockMask


def flex(problem: Problem) -> Contender:
    require_half_on_gpu(problem)
    refuse_if(problem.dropout_p, "has no dropout")
    build_mask = block_mask_builder(problem)

    from torch._functorch import config
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # or the rows together would pass the limit on recompilations
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    attend = partial(
        compiled,
        *heads_first(problem),
        scale=problem.scale,
        enable_gqa=problem.shape.heads != problem.shape.kv_heads,
    )
    # A backward pass that may overwrite its saved tensors cannot be repeated.
    context = partial(config.patch, donated_buffer=False)
    if problem.replans:
        return Contender(lambda: attend(block_mask=build_mask()), tokens_first, context)
    return Contender(partial(attend, block_mask=build_mask()), tokens_first, context)


def block_mask_builder(problem: Problem) -> Callable[[], "BlockMask | None"]:
    pattern = problem.pattern
    if isinstance(pattern, Blocks):
        keep = pattern.keep[None]
        no_blocks = block_lists(torch.zeros_like(keep))
        return lambda: _block_mask(problem, no_blocks, block_lists(keep), None)
    # Compiling it takes seconds for each row, and on the others cuDNN is faster.
    is_wanted = isinstance(pattern, Band) and (pattern.window or problem.backend == "triton")
    if not isinstance(pattern, Band) or not is_wanted or pattern.cache_lengths is not None:
        raise Unsupported("is timed on block maps and windows only, or beside the triton back end")
    if not pattern.causal and not pattern.packing:
        return lambda: None

    window, shift = pattern.window, pattern.keys - pattern.queries
    begin, end = (bound.int() for bound in pattern.key_range(torch.arange(pattern.queries, device=problem.q.device)))

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if pattern.packing:
            return (key >= begin[query]) & (key < end[query])
        return (key <= query + shift) & (key > query + shift - window) if window else key <= query + shift

    first_query, first_key = (
        torch.arange(0, n, BLOCK, device=problem.q.device) for n in (pattern.queries, pattern.keys)
    )
    top_begin, top_end = pattern.key_range(first_query[:, None])
    bottom_begin, bottom_end = pattern.key_range((first_query[:, None] + BLOCK).clamp(max=pattern.queries) - 1)
    touched = ((first_key < bottom_end) & (first_key + BLOCK > top_begin))[None, None]
    full = ((first_key >= bottom_begin) & (first_key + BLOCK <= top_end))[None, None]
    return lambda: _block_mask(problem, block_lists(touched & ~full), block_lists(full), is_visible)


def _block_mask(
    problem: Problem, partly: tuple[Tensor, Tensor], fully: tuple[Tensor, Tensor], mask_mod: Any
) -> "BlockMask":
    from torch.nn.attention.flex_attention import BlockMask

    block_mask: BlockMask = BlockMask.from_kv_blocks(
        *partly,
        *fully,
        BLOCK_SIZE=BLOCK,
        mask_mod=mask_mod,
        seq_lengths=(problem.q.shape[1], problem.k.shape[1]),
        compute_q_blocks=problem.backward,
    )
    return block_mask
