"""`spanattn bench --inputs FILE --mask ...`."""

import json

import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import save_file

import reference
from spanattn.cli import main

GRID, TILES = (4, 16, 20), {"window": (2, 8, 8), "tile": (2, 4, 4)}


@pytest.fixture
def bench(tmp_path):
    def run(tensors, *arguments, metadata=None):
        save_file(tensors, tmp_path / "in", metadata)
        common = ["--inputs", tmp_path / "in", "--turns", 1, "--turn-ms", 1, "--json", tmp_path / "out"]
        return main(["bench", *map(str, [*common, *arguments])])

    return run


def qkv(tokens=1300, dtype=torch.float32):
    return {f"a.{role}": torch.randn(1, tokens, 2, 64).to(dtype) for role in "qkv"}


def test_each_mask_s_error_is_the_true_one(bench, tmp_path, capsys):
    tensors, tiles = qkv(), f"tiles(window={TILES['window']}, tile={TILES['tile']})"
    arguments = ["--mask", "all", "--mask", tiles, "--plot", tmp_path / "plot.png", "--device", "cpu"]
    assert bench(tensors, *arguments, metadata={"a.grid": "4,16,20"}) == 0
    rows = {row["mask"]: row for row in json.loads((tmp_path / "out").read_text())["tradeoffs"]}
    assert list(rows) == ["dense", "neighborhood", "radial", "tiles", "top_blocks", tiles]
    q, k, v = (tensor.double() for tensor in tensors.values())
    exact = reference.attention(q, k, v)[0]
    for name, options in (("dense", {}), ("neighborhood", {}), ("radial", {}), ("top_blocks", {}), ("tiles", TILES)):
        out = reference.attention(q, k, v, reference.video_cells(name, options, GRID, q, k))[0]
        row = rows[tiles if options else name]
        assert row["error"] == pytest.approx(float((out - exact).norm() / exact.norm()), abs=1e-5)
        assert row["speed_up"] == rows["dense"]["ms"] / row["ms"]
    out = capsys.readouterr().out
    assert f"{rows['radial']['error']:.4f}" in out
    assert "8bit is left out" in out
    assert imread(tmp_path / "plot.png").std() > 0


@pytest.mark.gpu
def test_both_precisions_on_a_gpu(bench, tmp_path):
    assert bench(qkv(8200, torch.bfloat16), "--mask", "all", "--grid", "8,32,32") == 0
    rows = json.loads((tmp_path / "out").read_text())["tradeoffs"]
    assert [row["precision"] for row in rows] == ["full", "8bit"] * 5
    assert rows[0]["error"] < 0.004 < rows[1]["error"] < 0.048


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mask", "radial"], "pass --grid"),
        (["--mask", "radial", "--grid", "4,4"], "three positive numbers"),
        (["--mask", "radial", "--grid", "4,4,4"], "at least 64"),
        (["--mask", "round", "--grid", "1,2,2"], "mask is 'round'"),
        (["--mask", "top_blocks(kept=1)", "--grid", "1,2,2"], "no option 'kept'"),
        (["--mask", "top_blocks(exit())", "--grid", "1,2,2"], "cannot read"),
        (["--mask", "radial", "--causal"], "no --causal"),
        (["--mask", "radial", "--pass", "bwd"], "no --pass"),
        (["--grid", "1,2,2"], "needs --mask"),
    ],
)
def test_bad_flags_get_one_line(bench, capsys, arguments, message):
    assert bench(qkv(8), *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
