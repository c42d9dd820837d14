"""Bad values on the GPU spoil their rows with NaN, and are reported without a wait."""

import subprocess
import sys

import pytest
import torch

import spanattn
from bad_values import APPENDS, CASES, GOOD_APPEND, WITH_GRADIENTS, assert_gradients_spoiled, assert_spoiled
from checks import Target
from paged_cache import rotary_tables
from spanattn import masks

pytestmark = pytest.mark.gpu

each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


@pytest.fixture(params=["auto", "sm80", "triton", "portable"])
def cuda(request):
    """`auto` is the fastest native back end."""
    fastest = "sm90" if torch.cuda.get_device_capability() == (9, 0) else "sm80"
    return Target("cuda", fastest if request.param == "auto" else request.param)


def earlier(message):
    return pytest.raises(ValueError, match=f"^an earlier call on cuda:0 was at fault.*: {message}")


@each_case
def test_a_bad_value_spoils_its_rows_and_is_raised_once(cuda, case):
    inputs = case.inputs(cuda)
    clean = cuda.attention(*inputs, **case.arguments(cuda.tensor, case.good), return_lse=True)
    spanattn.check()
    results = cuda.attention(*inputs, **case.arguments(cuda.tensor, case.bad), return_lse=True)
    with earlier(case.message):
        spanattn.check()
    spanattn.check()
    for result, expected in zip(results, clean, strict=True):
        assert_spoiled(result, expected, case.spoiled_rows("cuda"))


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_the_backward_pass_does_the_same(cuda, name):
    case = CASES[name]
    inputs = [tensor.detach().requires_grad_() for tensor in case.inputs(cuda)]
    dout = torch.randn_like(inputs[0])
    clean = torch.autograd.grad(cuda.attention(*inputs, **case.arguments(cuda.tensor, case.good)), inputs, dout)
    out = cuda.attention(*inputs, **case.arguments(cuda.tensor, case.bad))
    with earlier(case.message):
        spanattn.check()
    gradients = torch.autograd.grad(out, inputs, dout)
    with earlier(case.message):
        spanattn.check()
    assert_gradients_spoiled(gradients, clean, name)


@pytest.mark.parametrize("following", ["native", "portable", "append"])
def test_no_call_waits_and_a_later_one_raises_the_first_fault(cuda, following):
    q, k, v = cuda.inputs(2, 1, 32)
    good, first, second = (masks.padded(k_lens=cuda.tensor([5, length])) for length in (9, 40, 50))
    cuda.attention(q, k, v, good)
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    busy = torch.cuda.current_stream().record_event()
    for mask in (first, second, good):
        cuda.attention(q, k, v, mask)
    assert not busy.query()
    torch.cuda.synchronize()

    def call():
        if following == "append":
            return spanattn.append(k, v, q, q, 0)
        return spanattn.attention(q, k, v, backend="portable" if following == "portable" else None)

    with earlier(r"k_lens\[1\] is 40"):
        call()
    assert call().isfinite().all()


def test_a_replay_reports_what_it_reads(cuda):
    case = CASES["page 99"]
    inputs, arguments = case.inputs(cuda), case.arguments(cuda.tensor, case.good)
    clean, graph = cuda.attention(*inputs, **arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cuda.attention(*inputs, **arguments)
    for _ in range(2):
        arguments["page_table"][1] = cuda.tensor(case.bad)
        graph.replay()
        with earlier(case.message):
            spanattn.check()
        assert_spoiled(out, clean, case.spoiled_rows("cuda"))
        arguments["page_table"][1] = cuda.tensor(case.good)
        graph.replay()
        spanattn.check()
        assert torch.equal(out, clean)


def test_a_process_may_capture_its_first_call():
    program = """
import torch, spanattn
q, lengths = torch.ones(1, 1, 1, 64, device="cuda").half(), torch.tensor([2], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    spanattn.attention(q, q, q, spanattn.masks.padded(k_lens=lengths))
graph.replay()
spanattn.check()
"""
    errors = subprocess.run([sys.executable, "-c", program], text=True, capture_output=True).stderr
    assert "ValueError: an earlier call on cuda:0 was at fault" in errors, errors


def test_merged_parts_are_spoiled(cuda):
    case = CASES["falling offset"]
    q, k, v = case.inputs(cuda)
    inputs = q, k.split(200, 1), v.split(200, 1)
    good, bad = (case.arguments(cuda.tensor, value) for value in (case.good, case.bad))
    clean = spanattn.chunked_attention(*inputs, **good, backend=cuda.backend)
    torch.cuda._sleep(600_000_000)  # or a later chunk would raise an earlier one's fault
    out = spanattn.chunked_attention(*inputs, **bad, backend=cuda.backend)
    with earlier(case.message):
        spanattn.check()
    assert_spoiled(out, clean, case.spoiled_rows("cuda"))


def test_a_mask_made_dense_reports_too():
    masks.packed(torch.tensor([0, 3, 9], device="cuda")).to_dense(8, 8)
    with earlier(r"cu_seqlens_q\[2\] is 9"):
        spanattn.check()


def test_one_bad_page_of_a_large_table_is_found():
    q, cache = torch.ones(300, 1, 1, 64, device="cuda").half(), torch.ones(4, 1, 1, 64, device="cuda").half()
    table = torch.zeros(300, 2000, dtype=torch.int32, device="cuda")
    table[277, 1999] = 4
    out = spanattn.attention(q, cache, cache, page_table=table)
    with earlier(r"page_table\[277, 1999\] is 4"):
        spanattn.check()
    assert_spoiled(out, q, torch.arange(300, device="cuda") == 277)


@pytest.mark.parametrize(("changes", "message"), APPENDS.values(), ids=list(APPENDS))
@pytest.mark.parametrize("table_device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=["native", "portable"])
def test_a_token_without_a_place_spoils_its_sequence(changes, message, table_device, dtype):
    target = Target("cuda", None if dtype == torch.float16 else "portable")
    (q, k, v), caches = target.inputs(2, 1, 1, dtype=dtype), target.randn(2, 4, 16, 2, 32, dtype=dtype)
    rotary = dict(zip(("rotary_cos", "rotary_sin"), rotary_tables(target, 40, 8, dtype), strict=True))

    def append(values):
        arguments = {name: target.tensor(value) for name, value in values.items()}
        arguments["page_table"] = arguments["page_table"].to(table_device)
        own = caches.clone()
        return own, arguments["page_table"], spanattn.append(*own, k, v, **arguments, **rotary)

    def attend(own, table, lengths):
        return target.attention(q, *own, masks.padded(k_lens=lengths), page_table=table)

    clean = attend(*append(GOOD_APPEND))
    spanattn.check()
    appended = append({**GOOD_APPEND, **changes})
    with earlier(message):
        spanattn.check()
    assert_spoiled(attend(*appended), clean, target.tensor([False, True]))
    if "positions" not in changes:
        with earlier(""):
            spanattn.check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=["native", "portable"])
def test_bad_offsets_leave_an_append_no_length(dtype):
    tokens, caches = torch.ones(300, 1, 8, dtype=dtype, device="cuda"), torch.ones(2, 300, 4, 1, 8).to("cuda", dtype)
    offsets = torch.arange(301, device="cuda")
    assert (spanattn.append(*caches, tokens, tokens, 1, cu_seqlens=offsets) == 2).all()
    offsets[300] = 7
    lengths = spanattn.append(*caches, tokens, tokens, 1, cu_seqlens=offsets)
    with earlier(r"cu_seqlens\[300\] is 7 after 299"):
        spanattn.check()
    assert (lengths == -1).all()
