"""The GPU back ends among streams, graphs and devices, and their use of memory."""

from contextlib import contextmanager
from ctypes import CDLL

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical, assert_l2_close, differentiate
from mixed_mask import mixed_mask
from spanattn import masks

pytestmark = pytest.mark.gpu

TOKENS = 3000


@contextmanager
def while_the_gpu_is_busy():
    """Fails if the body waits for the device, whether through torch or not."""
    torch.cuda.synchronize()
    torch.cuda._sleep(400_000_000)
    busy = torch.cuda.current_stream().record_event()
    yield
    assert not busy.query()


def captured(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def test_a_call_finds_its_device_after_the_threads_context_has_changed(gpu):
    q, k, v = gpu.inputs(1, 200, 300)
    expected = gpu.attention(q, k, v)
    assert CDLL("libcuda.so.1").cuCtxSetCurrent(None) == 0
    assert torch.equal(gpu.attention(q, k, v), expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_call_never_waits(gpu, device):
    q, k, v = gpu.inputs(1, TOKENS, TOKENS, 16)
    make_mask = mixed_mask(device, TOKENS)
    expected = gpu.attention(q, k, v, make_mask())
    with while_the_gpu_is_busy():
        out = gpu.attention(q, k, v, make_mask())
    assert torch.equal(out, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_graph_replays_on_new_inputs(gpu, device):
    q, k, v = gpu.inputs(1, TOKENS, TOKENS, 16)
    mask = mixed_mask(device, TOKENS)()
    graph, out = captured(lambda: gpu.attention(q, k, v, mask))
    for _ in range(2):
        q.normal_()
        graph.replay()
        assert torch.equal(out, gpu.attention(q, k, v, mask))


def test_a_graph_of_both_passes_replays_on_new_inputs_and_lengths(gpu):
    q, k, v = gpu.inputs(None, TOKENS, TOKENS, 8, 2, 128)
    dout, offsets = torch.randn_like(q), gpu.tensor([0, 1000, 2900])
    mask = masks.packed(offsets) & masks.causal()

    def step():
        return differentiate(lambda *qkv: gpu.attention(*qkv, mask, return_lse=True, deterministic=True), q, k, v, dout)

    graph, results = captured(step)
    for new_offsets in ([0, 1, 3000], [0, 2500, 2500]):
        offsets.copy_(gpu.tensor(new_offsets))
        for tensor in (q, k, v, dout):
            tensor.normal_()
        graph.replay()
        assert_identical(results, step())


def test_a_graph_follows_lengths_on_the_device_and_freezes_those_on_the_host(gpu):
    q, k, v = gpu.inputs(2, 200, 500)
    q_lens, k_lens = torch.tensor([200, 150]), gpu.tensor([500, 20])
    mask = masks.padded(q_lens, k_lens)
    graph, out = captured(lambda: gpu.attention(q, k, v, mask))
    q_lens.fill_(1)
    k_lens.copy_(gpu.tensor([3, 400]))
    graph.replay()
    assert torch.equal(out, gpu.attention(q, k, v, masks.padded([200, 150], [3, 400])))


@pytest.mark.parametrize("is_portable", [False, True])
def test_dropout_in_a_graph_is_fresh_at_each_replay_and_the_same_in_backward(gpu, is_portable):
    q, k, _ = gpu.inputs(1, 64, 64, 1, size=64)
    identity = torch.eye(64, device="cuda", dtype=q.dtype)[None, :, None]

    def kept_in_both_passes():
        v = identity.clone().requires_grad_()
        out = spanattn.attention(q, k, v, dropout_p=0.5, backend="portable" if is_portable else gpu.backend)
        return out.detach()[0, :, 0] != 0, torch.autograd.grad(out, v, identity)[0][0, :, 0].T != 0

    graph, (forward, backward) = captured(kept_in_both_passes)
    graph.replay()
    first = forward.clone()
    graph.replay()
    assert torch.equal(forward, backward)
    assert not torch.equal(forward, first)


def test_another_stream_waits_for_the_plan(gpu):
    q, k, v = gpu.inputs(1, TOKENS, TOKENS)
    make_mask = mixed_mask("cuda", TOKENS)
    expected, mask, other = gpu.attention(q, k, v, make_mask()).clone(), make_mask().frozen(), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda._sleep(400_000_000)
    gpu.attention(q, k, v, mask)
    planned = torch.cuda.current_stream().record_event()
    with torch.cuda.stream(other):
        out = gpu.attention(q, k, v, mask)
    other.synchronize()
    planned.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.two_gpus
def test_a_call_runs_on_its_tensors_device(gpu):
    q, k, v = gpu.inputs(1, 2048, 2048, 32, size=128)
    mask, options = mixed_mask("cpu", 2048)(), {"deterministic": True}
    expected = gpu.run(q, k, v, mask, dout=q, **options)
    q, k, v = (tensor.to("cuda:1") for tensor in (q, k, v))
    results = gpu.run(q, k, v, mask, dout=q, **options)
    assert torch.cuda.current_device() == 0
    assert {result.device for result in results} == {q.device}
    assert_identical([result.to("cuda:0") for result in results], expected)


def test_repeats_are_bitwise_equal(gpu):
    q, k, v = gpu.inputs(1, TOKENS, TOKENS, 32, 8, 128, dtype=torch.bfloat16)
    for make_mask in (mixed_mask("cuda", TOKENS), lambda: None):
        first = gpu.run(q, k, v, make_mask())
        for _ in range(50):
            assert_identical(gpu.run(q, k, v, make_mask()), first)


@pytest.mark.parametrize(
    "mask", [None, masks.causal(), masks.packed([0, 5000, 8192])], ids=["none", "causal", "packed"]
)
def test_forward_takes_under_two_percent_of_its_inputs(gpu, mask):
    q, k, v = gpu.inputs(1, 8192, 8192, 8, size=128)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = gpu.attention(q, k, v, mask)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 0.02 * 3 * q.nbytes


def test_a_tensor_past_two_to_the_31_elements(gpu):
    tokens, seen = 2_097_153, 512
    x = torch.randn(tokens, 16, 64, device="cuda", dtype=torch.float16)
    out, lse = gpu.attention(x, x, x, masks.window(seen - 1, 0), scale=0.02, return_lse=True)
    keys = x[-(seen + 200) :]
    expected = Expected(x[-200:], keys, keys, reference.window(seen - 1, 0)(200, len(keys)), scale=0.02).exact
    assert_l2_close(out[-200:], expected.out, torch.float16)
    torch.testing.assert_close(lse[-200:].double(), expected.lse, rtol=3e-5, atol=1e-5)


def test_rows_further_apart_than_32_bits_reach(gpu):
    wide = torch.empty(410_923, 9728, device="cuda", dtype=torch.bfloat16)
    q = wide[:, : 16 * 96].unflatten(1, (16, 96)).normal_()
    _, k, v = gpu.inputs(None, 1, 200, 16, size=96, dtype=torch.bfloat16)
    assert torch.equal(gpu.attention(q, k, v), gpu.attention(q.contiguous(), k, v))


def test_gradients_of_rows_further_apart_than_32_bits_reach(gpu):
    wide = torch.empty(410_923, 9728, device="cuda", dtype=torch.bfloat16)
    dout = wide[:, : 16 * 96].unflatten(1, (16, 96)).normal_()
    q, k, v = gpu.inputs(None, 410_923, 8, 16, size=96, dtype=torch.bfloat16)
    assert_identical(gpu.run(q, k, v, dout=dout), gpu.run(q, k, v, dout=dout.contiguous()))


def test_a_repeated_call_follows_its_stream_into_a_graph_and_raises_an_earlier_fault():
    q = torch.randn(1, 1, 4, 64, device="cuda").half()
    k = torch.randn(1, 9000, 4, 64, device="cuda").half()
    for _ in range(2):
        spanattn.attention(q, k, k)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = spanattn.attention(q, k, k)
    k.normal_()
    graph.replay()
    assert torch.equal(out, spanattn.attention(q, k, k, return_lse=True)[0])

    spanattn.attention(q, k, k, masks.padded(None, torch.tensor([9001], device="cuda")))
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="an earlier call"):
        spanattn.attention(q, k, k)
