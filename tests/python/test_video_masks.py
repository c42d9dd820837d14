"""`masks.radial` and `masks.tiles`."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import spanattn
from checks import assert_l2_close
from spanattn import masks
from spanattn.cli.expression import parse_mask


@settings(max_examples=40)
@given(st.integers(1, 9), st.integers(1, 900), st.integers(0, 8))
def test_radial_follows_its_rule(frames, size, extra):
    tokens = frames * size + extra
    keep = torch.ops.spanattn.radial(tokens, frames)
    assert torch.equal(keep, reference.radial(tokens, frames))
    assert keep.diagonal().all()


@pytest.mark.parametrize(("tokens", "kept"), [(32760, 21329), (75600, 85317)])
def test_radial_keeps_as_many_blocks_as_lightx2v_for_wan(tokens, kept):
    assert torch.ops.spanattn.radial(tokens, 21).sum() == kept


def extents(most):
    return st.tuples(*[st.integers(1, most)] * 3)


@settings(max_examples=60)
@given(extents(9), extents(4), extents(4))
def test_tiles_follow_their_rule(grid, tile, tiles_across):
    window, tokens = [side * count for side, count in zip(tile, tiles_across, strict=True)], math.prod(grid)
    mask, order = masks.tiles(grid, window, tile)
    assert order.sort().values.tolist() == list(range(tokens))
    assert torch.equal(mask.to_dense(tokens, tokens)[0, 0], reference.tiles(grid, window, tile)[order][:, order])


def test_tiles_of_128_tokens_are_whole_blocks():
    mask, _ = masks.tiles((4, 24, 32), (2, 24, 24), (2, 8, 8))
    shares = mask.to_dense(3072, 3072).view(24, 128, 24, 128).float().mean((1, 3))
    assert ((shares == 0) | (shares == 1)).all()
    assert (shares.sum(1) == 9).all()


@pytest.mark.parametrize("name", ["radial", "tiles"])
def test_attention_under_them(target, name):
    grid, tokens = (5, 15, 20), 1500
    q, k, v = torch.randn(3, tokens, 1, 64).to(target.device, target.dtype)
    mask, order = masks.radial(tokens, 5), torch.arange(tokens)
    visible = reference.blocks(reference.radial(tokens, 5), 128, 128, tokens, tokens)
    if name == "tiles":
        mask, order = masks.tiles(torch.tensor(grid), np.array([4, 8, 16]), torch.Size([2, 8, 8]))
        visible = reference.tiles(grid, (4, 8, 16), (2, 8, 8))
    assert not visible.all()
    out = spanattn.attention(q[order], k[order], v[order], mask, backend=target.backend)
    assert_l2_close(out, reference.attention(q.double(), k.double(), v.double(), visible)[0][order], q.dtype)


def test_they_build_in_compiled_code_and_under_a_default_device():
    def attend(q):
        mask, order = masks.tiles((4, 16, 20), (2, 8, 8), (2, 4, 4))
        return spanattn.attention(q[order], q, q, mask | masks.radial(len(q), 4))

    q = torch.randn(1280, 1, 8)
    expected = attend(q)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(q), expected)
    with torch.device("meta"):
        assert torch.equal(attend(q), expected)


def test_the_command_line_knows_their_sizes():
    assert parse_mask("radial(900, 3)")[1] == (900, 900)
    mask, size = parse_mask("tiles((1, 1, 4), (1, 1, 2), (1, 1, 2))")
    assert mask.to_text(*size) == "██··\n██··\n··██\n··██"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: masks.radial(5, 0), "num_frames is 0"),
        (lambda: masks.radial(5, 6), "tokens is 5"),
        (lambda: masks.radial(1 << 30, 21), "at most 5.9 million"),
        (lambda: masks.radial(256, 2).to_dense(300, 300), "256"),
        (lambda: masks.tiles((4, 4), (1, 1, 1), (1, 1, 1)), r"grid is \(4, 4\)"),
        (lambda: masks.tiles((4, 4, 4), 2, (1, 1, 1)), "window is 2"),
        (lambda: masks.tiles((4, 4, 4), (2, 2, 2), (1, 0, 1)), "tile is"),
        (lambda: masks.tiles((4, 4, 4), (2, 3, 2), (2, 2, 2)), "window has 3 tokens where tile has 2"),
        (lambda: masks.tiles((1000, 1000, 1000), (9, 9, 9), (1, 1, 1)), "too many"),
        (lambda: masks.tiles((2, 2, 2), (1, 1, 1), (1, 1, 1)).mask.to_dense(9, 9), "8"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
