"""Masks drawn as text and as PNG."""

import pytest
import torch
from matplotlib.image import imread

from spanattn import masks
from spanattn.masks import _raster


def lines(*rows):
    return "\n".join(rows)


def test_a_small_mask_gets_a_character_for_each_cell():
    assert masks.causal().to_text(3, 5) == lines("███··", "████·", "█████")
    assert (masks.packed([0, 2, 4]) & masks.causal()).to_text(4, 4) == lines("█···", "██··", "··█·", "··██")


@pytest.mark.parametrize(("visible", "shade"), [(0, "·"), (1, "░"), (8, "▒"), (15, "▓"), (16, "█")])
def test_a_character_is_shaded_by_its_visible_share(visible, shade):
    cells = (torch.arange(16) < visible).view(4, 4)
    assert masks.dense(cells).to_text(4, 4, width=1) == shade


def test_characters_are_twice_as_tall_as_wide():
    picture = masks.blocks([[1, 0], [1, 1]], 512).to_text(1024, 1024, width=8)
    assert picture == lines("████····", "████····", "████████", "████████")


@pytest.mark.parametrize(("queries", "keys"), [(1, 100_000), (100_000, 1), (65, 64), (67, 131), (32760, 512)])
def test_any_proportions_fit_the_width_and_leave_no_gap(queries, keys):
    rows = masks.window(None, None).to_text(queries, keys).splitlines()
    assert 1 <= len(rows) <= 64
    assert set(rows) == {"█" * min(64, keys)}


def test_the_cost_follows_the_picture_and_not_the_mask(monkeypatch):
    asked, visible = [], _raster.Raster.visible

    def counting(self, queries, keys):
        asked.append(len(queries) * len(keys))
        return visible(self, queries, keys)

    monkeypatch.setattr(_raster.Raster, "visible", counting)
    rows = masks.causal().to_text(1 << 30, 1 << 30).splitlines()
    assert (rows[0][-1], rows[-1][0]) == ("·", "█")
    assert 0 < sum(asked) <= 16 * 64 * 32


def test_batch_and_head_choose_what_is_drawn():
    assert masks.padded(k_lens=[1, 3]).to_text(1, 4, batch=1) == "███·"
    per_head = masks.blocks(torch.eye(2, dtype=torch.bool)[:, None], 2)
    assert [per_head.to_text(1, 4, head=head) for head in (0, 1)] == ["██··", "··██"]
    assert masks.causal().to_text(2, 2, batch=3, head=5) == lines("█·", "██")


@pytest.mark.parametrize(
    ("options", "message"), [({"batch": 2}, "batch is 2"), ({"head": -1}, "head is -1"), ({"width": 0}, "width is 0")]
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        masks.padded([1, 3]).to_text(4, 4, **options)


def test_an_empty_mask_has_empty_text_and_no_png(tmp_path):
    assert masks.causal().to_text(0, 4) == ""
    with pytest.raises(ValueError, match="q_len is 0"):
        masks.causal().to_png(tmp_path / "mask.png", 0, 4)


def darkness(path):
    """0 for the lightest pixel and 1 for the darkest."""
    red = torch.from_numpy(imread(path))[..., 0]
    return (red.max() - red) / (red.max() - red.min())


def test_a_png_enlarges_a_small_mask_exactly(tmp_path):
    mask = masks.window(1, 0)
    mask.to_png(tmp_path / "mask.png", 4, 8, width=32)
    expected = mask.to_dense(4, 8)[0, 0].repeat_interleave(4, 0).repeat_interleave(4, 1)
    assert torch.equal(darkness(tmp_path / "mask.png"), expected.float())


def test_a_png_of_a_large_mask_is_as_dark_as_the_mask_is_dense(tmp_path):
    masks.neighborhood(32760, 21).to_png(tmp_path / "mask.png", 32760, 32760, width=200)
    picture = darkness(tmp_path / "mask.png")
    assert picture.shape == (200, 200)
    assert picture.mean() == pytest.approx(0.369, abs=0.01)
