"""`backends`, `explain`, and the warning that a fall-back gives."""

import warnings
from unittest import mock

import pytest
import torch

import spanattn
from spanattn import masks
from spanattn._runtime import passes


def test_backends_lists_the_one_under_test_as_usable(target):
    assert spanattn.Backend(target.backend, usable=True, reason="") in spanattn.backends()


def test_backends_gives_a_reason_for_just_the_unusable_ones():
    backends = spanattn.backends()
    assert [backend.name for backend in backends] == ["sm90", "sm80", "cpu", "triton", "portable"]
    assert all(backend.usable != bool(backend.reason) for backend in backends)
    assert torch.cuda.is_available() or not backends[0].usable


@pytest.mark.parametrize(
    ("make_mask", "in_squares", "in_tall_tiles", "in_narrow_tiles"),
    [
        (lambda tensor: None, (16, 0, 0), (8, 0, 0), (32, 0, 0)),
        (lambda tensor: masks.causal(), (6, 4, 6), (2, 4, 2), (12, 8, 12)),
        (lambda tensor: masks.window(0, 0), (0, 4, 12), (0, 4, 4), (0, 8, 24)),
        (lambda tensor: masks.blocks(tensor(torch.eye(4, dtype=torch.bool))), (4, 0, 12), (0, 4, 4), (8, 0, 24)),
        (lambda tensor: masks.spans(tensor([[0, 256]]), tensor([[128, 300]])), (2, 2, 12), (1, 1, 6), (4, 2, 26)),
    ],
)
def test_explain_counts_tiles(target, make_mask, in_squares, in_tall_tiles, in_narrow_tiles):
    by_backend = {"cpu": ((256, 128), in_tall_tiles), "sm80": ((128, 64), in_narrow_tiles)}
    if target.usual_dtype and target.device == "cuda":  # Triton's float32
        by_backend["triton"] = by_backend["sm80"]
    tile, (full, partial, skipped) = by_backend.get(target.backend, ((128, 128), in_squares))
    q, k, v = target.inputs(2, 512, 512, heads=3, size=128)
    explanation = spanattn.explain(q, k, v, make_mask(target.tensor), backend=target.backend)
    assert (explanation.backend, explanation.tile_shape) == (target.backend, tile)
    counts = (explanation.full_tiles, explanation.partial_tiles, explanation.skipped_tiles)
    assert counts == (6 * full, 6 * partial, 6 * skipped)
    assert target.backend in str(explanation)
    assert f"{6 * (full + partial)} visited" in str(explanation)


@pytest.mark.gpu
def test_explain_waits_and_so_refuses_bad_values_on_the_gpu(gpu):
    with pytest.raises(ValueError, match=r"^cu_seqlens_q\[2\] is 100"):
        spanattn.explain(*gpu.inputs(1, 512, 512), masks.packed(gpu.tensor([0, 300, 100])), backend=gpu.backend)


def test_explain_refuses_what_attention_refuses(target):
    with pytest.raises(ValueError, match=r"^softcap"):
        spanattn.explain(*target.inputs(1, 4, 4), softcap=-1)


def test_the_host_runs_cpu_without_a_warning():
    q = torch.zeros(1, 4, 1, 64, dtype=torch.bfloat16)
    explanation = spanattn.explain(q, q, q)
    assert (explanation.backend, explanation.backward_backend) == ("cpu", "cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        spanattn.attention(q.requires_grad_(), q, q).sum().backward()


@pytest.mark.gpu
def test_the_newest_kernels_are_the_default():
    newest = "sm90" if torch.cuda.get_device_capability() == (9, 0) else "sm80"
    q = torch.randn(1, 200, 2, 64, dtype=torch.bfloat16, device="cuda")
    assert spanattn.explain(q, q, q).backend == newest
    assert torch.equal(spanattn.attention(q, q, q), spanattn.attention(q, q, q, backend=newest))


def test_falling_back_warns_once_with_the_reason(native):
    q = torch.zeros(1, 4, 1, 584, dtype=torch.bfloat16, device=native.device)
    explanation = spanattn.explain(q, q, q)
    assert explanation.backend == "portable"
    assert f"{spanattn.explain(*[q[..., :8]] * 3).backend} does not support head size 584" in explanation.reason
    with mock.patch.object(passes, "_warned", set()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for backend in ("portable", None, None):
            spanattn.attention(q, q, q, backend=backend)
            assert len(caught) == (backend is None)
    assert explanation.reason in str(caught[0].message)
