"""Programs that spanattn 0.1.0 exported, and masks that it pickled, give the results that they gave there.

released/make.py says what the files hold.
"""

import pytest
import torch

from released import replay


@pytest.fixture(scope="module")
def recorded():
    return torch.load(replay.FOLDER / "results.pt")


@pytest.fixture(autouse=True)
def _rounding_as_on_any_processor(monkeypatch):
    monkeypatch.setenv("SPANATTN_CPU_LEVEL", "baseline")


def assert_same(cases, expected):
    assert cases.keys() == expected.keys()
    for name, values in cases.items():
        tolerance = 2**-7 if name == "bfloat16" else 1e-5  # a gradient may round the other way
        torch.testing.assert_close(
            values, expected[name], rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("name", ["training", "video", "decoding", "decoding_functional", "backward"])
def test_exported_programs(recorded, name):
    program, inputs = replay.load_program(name), recorded["inputs"][name]
    assert_same(replay.infer(program, inputs), recorded["inferred"][name])
    if name in ("training", "video"):
        assert_same(replay.train(program, inputs), recorded["trained"][name])


def test_pickled_masks_still_follow_their_tensors(recorded):
    masks, tensors = replay.load_masks()
    assert_same(replay.use_masks(masks), recorded["masks"])
    for name, tensor in tensors.items():
        tensor.copy_(recorded["inputs"]["training"][name].detach())
    assert_same(replay.use_masks(masks), recorded["masks_after_writes"])


def test_pickled_masks_show_the_same_cells_to_every_back_end(recorded, target):
    masks, _ = replay.load_masks()
    for name, cells in recorded["cells"].items():
        assert torch.equal(masks[name].to_dense(replay.TOKENS, replay.TOKENS), cells), name
        if name != "dense_additive":
            target.check(*target.inputs(1, replay.TOKENS, replay.TOKENS), masks[name], cells)
