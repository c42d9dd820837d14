"""What the `cpu` back end promises beyond the shared behaviour: threads, memory, levels, and the work that it skips."""

import ctypes
import mmap
import sys
import time
from pathlib import Path

import pytest
import torch

import reference
import spanattn
from checks import Expected, assert_identical
from programs import output_of
from spanattn import masks
from thread_count import threads

needs_proc = pytest.mark.skipif(not Path("/proc/self/task").is_dir(), reason="reads Linux's /proc")


def nanoseconds_by_thread():
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in Path("/proc/self/task").iterdir()}


def busy_threads(function):
    """How many threads do at least a quarter of what the busiest does."""
    before = nanoseconds_by_thread()
    function()
    spent = [total - before.get(task, 0) for task, total in nanoseconds_by_thread().items()]
    return sum(4 * own >= max(spent) for own in spent)


@pytest.mark.each_cpu_level
@pytest.mark.parametrize(
    ("shape", "bias_shape"),
    [
        ((1, 1100, 1100, 1, 1), (1100,)),
        ((1, 1, 9000, 4, 1), (4, 1, 9000)),
        ((3, 300, 600, 4, 2), (300, 600)),
        ((3, 300, 600, 4, 2), (4, 300, 1)),
    ],
    ids=str,
)
def test_results_do_not_depend_on_the_threads(cpu, shape, bias_shape):
    leaves = [t.requires_grad_() for t in (*cpu.inputs(*shape), cpu.randn(*bias_shape), cpu.randn(shape[3]))]
    q, k, v, bias, sinks = leaves
    dout = torch.randn_like(q)

    def results(count):
        with threads(count):
            out, lse = cpu.attention(q, k, v, masks.causal(), bias=bias, sinks=sinks, return_lse=True)
            return [out, lse, *torch.autograd.grad(out, leaves, dout)]

    for count in (2, 3, 16):
        assert_identical(results(count), results(1))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("name", ["window", "blocks", "pages"])
def test_jobs_that_share_a_thread_keep_their_own_tiles(cpu, name):
    """One thread runs four at a time, and 64 threads run each alone."""
    q, k, v = cpu.inputs(1, 1100, 1536, heads=4, key_heads=2, size=16)
    mask = masks.blocks(torch.rand(4, 9, 12) < 0.4) if name == "blocks" else masks.window(300, 0)
    options = {"page_table": [[0]]} if name == "pages" else {}

    def results(count):
        with threads(count):
            return cpu.attention(q, k, v, mask, return_lse=True, **options)

    assert_identical(results(1), results(64))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize(("q_len", "heads"), [(1, 1), (1, 7), (5, 8), (130, 2)])
def test_split_keys_merge_to_the_whole(cpu, q_len, heads):
    q, k, v = cpu.inputs(2, q_len, 9000, heads, 1, size=24)
    # The second row's later shares see nothing.
    layout, keep = ([q_len] * 2, [8777, 9000], q_len, 9000), torch.arange(9000) < torch.tensor([[9000], [1500]])
    mask = masks.padded(*layout[:2]) & masks.causal() & masks.dense(keep.view(2, 1, 1, -1))
    visible = reference.padded(*layout, reference.causal) & keep.view(2, 1, 1, -1)
    cpu.check(q, k, v, mask, visible, inside=reference.padded(*layout), sinks=cpu.randn(heads))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("q_len", "heads"), [(1, 1), (2, 1), (1, 3), (2, 2), (5, 1), (2, 4)])
@pytest.mark.parametrize(("size", "value_size"), [(32, 96), (80, 16), (160, 576)])
def test_few_rows_read_keys_in_place_with_the_same_bits(cpu, dtype, q_len, heads, size, value_size):
    """Keys whose elements lie apart are always packed."""
    q, k, v = cpu.inputs(2, q_len, 303, heads, 1, size=size, value_size=value_size, dtype=dtype)
    k[1, 277:] = v[1, 277:] = torch.nan
    mask = masks.padded([q_len] * 2, [303, 277]) & masks.window(200, 0)
    spread = k.repeat_interleave(2, -1)[..., ::2]
    dout = cpu.randn(*q.shape[:3], value_size).to(dtype)
    for options in ({}, {"scale": 30.0}, {"softcap": 2.0, "alibi_slopes": [0.1] * heads}):
        results = cpu.run(q, k, v, mask, dout=dout, **options)
        assert results.out.isfinite().all()
        assert_identical(results, cpu.run(q, spread, v, mask, dout=dout, **options))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("count", [1, 2, 64])
def test_short_and_long_sequences_share_a_batch(cpu, count):
    """Those of up to 256 keys finish their own queries, of which the window hides whole tiles."""
    cu_q, cu_k = [0, 5, 305, 305, 325, 700, 720, 1020], [0, 5, 25, 40, 40, 340, 596, 853]
    q, k, v = cpu.inputs(1, 1030, 860, heads=4, key_heads=2, size=24)
    visible = reference.packed(cu_q, cu_k, 1030, 860, reference.window(100, 0))
    inside = reference.packed(cu_q, cu_k, 1030, 860)
    with threads(count):
        cpu.check(q, k, v, masks.packed(cu_q, cu_k) & masks.window(100, 0), visible, inside=inside, sinks=cpu.randn(4))


def before_a_forbidden_page(tensor):
    memory = torch.frombuffer(mmap.mmap(-1, 5 * mmap.PAGESIZE), dtype=torch.uint8)
    allowed, forbidden = memory.split(4 * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(forbidden.data_ptr()), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return allowed[-tensor.nbytes :].view(tensor.dtype).view_as(tensor).copy_(tensor)


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1, 15, 17, 40, 63])
def test_a_head_that_ends_inside_a_vector_touches_nothing_beyond(cpu, dtype, size):
    """The sanitizers cannot see this, since their build emulates AVX-512's masked moves away."""
    q, k, v, dout = torch.randn(4, 1, 19, 1, size, dtype=dtype)
    expected = cpu.run(q, k, v, dout=dout)
    q, k, v, dout, out = map(before_a_forbidden_page, (q, k, v, dout, torch.zeros_like(q)))
    assert_identical([cpu.attention(q, k, v, out=out)], [expected.out])
    for tensor in (q, k, v):
        tensor.requires_grad_()
    assert_identical(
        torch.autograd.grad(cpu.attention(q, k, v), (q, k, v), dout), [expected.dq, expected.dk, expected.dv]
    )


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("length", [1, 15, 17, 33, 127, 129, 161, 290])
@pytest.mark.parametrize("size", [8, 80])
def test_nan_in_an_earlier_job_stays_out_of_a_shorter_one(cpu, length, size):
    """One thread packs both batch rows into the same buffers, the longer first."""
    q, k, v = cpu.inputs(2, 384, 384, heads=1, size=size)
    dout, mask = torch.randn_like(q), masks.padded([384, length], [384, length])
    with threads(1):
        clean = cpu.run(q, k, v, mask, dout=dout)
        for tensor in (q, k, v, dout):
            tensor[0] = tensor[1, length:] = torch.nan
        dirty = cpu.run(q, k, v, mask, dout=dout)
    assert_identical([result[1] for result in dirty], [result[1] for result in clean])


@needs_proc
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("q_len", "k_len"), [(6000, 6000), (1, 1 << 22)])
def test_one_head_keeps_each_of_torchs_threads_busy(cpu, count, q_len, k_len):
    q, k, v = cpu.inputs(1, q_len, 1, heads=1, size=64)
    k, v = (tensor.expand(1, k_len, 1, 64) for tensor in (k, v))
    with threads(count):
        assert busy_threads(lambda: cpu.attention(q, k, v)) == count
        if q_len > 1:
            out = cpu.attention(q.requires_grad_(), k, v)
            assert busy_threads(lambda: out.backward(out.detach())) == count


@needs_proc
def test_the_library_shares_torchs_openmp():
    program = "import spanattn; print(len({row.split()[-1] for row in open('/proc/self/maps') if 'omp.so' in row}))"
    assert int(output_of(sys.executable, "-c", program)) == 1


PEAK_MEMORY = """
import re, torch, spanattn

def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def measure(tokens):
    start = resident("VmRSS")
    q, k, v = (torch.randn(tokens, 1, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    out = spanattn.attention(q, k, v, spanattn.masks.window(1000, 0))
    forward = (resident("VmHWM") - start) / (4 * q.nbytes)
    out.backward(torch.randn_like(out))
    return forward, (resident("VmHWM") - start) / (8 * q.nbytes)

torch.set_num_threads(2)
measure(512)
print(*measure(65536))
"""


@needs_proc
def test_peak_memory_stays_near_the_inputs_and_outputs():
    forward, backward = map(float, output_of(sys.executable, "-c", PEAK_MEMORY).split())
    assert 0.9 < forward <= 1.5
    assert 0.9 < backward <= 1.5


@pytest.mark.parametrize("name", ["window", "packed", "spans", "blocks"])
def test_hidden_tiles_cost_no_time(cpu, name):
    starts = range(0, 4096, 128)
    diagonal = [[start, start + 128] for start in starts]
    mask = {
        "window": masks.window(64, 0),
        "packed": masks.packed([*starts, 4096]),
        "spans": masks.spans(diagonal, diagonal[::-1]),
        "blocks": masks.blocks(torch.eye(32, dtype=torch.bool)),
    }[name]
    q, k, v = cpu.inputs(1, 4096, 4096, heads=1, size=64)

    def seconds(mask):
        began = time.thread_time()
        cpu.run(q, k, v, mask, dout=q)
        return time.thread_time() - began

    with threads(1):
        assert min(seconds(mask) for _ in range(3)) < seconds(None) / 4


def test_offsets_pass_2_to_the_32(cpu):
    q, k, v = cpu.inputs(1, 70, 70, dtype=torch.bfloat16)
    dout = torch.randn_like(q)
    # Only the pages that are written take memory.
    spread = torch.empty(1, 70, 1 << 26, dtype=q.dtype)[..., :256].unflatten(2, (4, 2, 32))
    views = [view.copy_(tensor) for view, tensor in zip(spread.unbind(2), (q, k, v, dout), strict=True)]
    assert_identical(cpu.run(*views[:3], dout=views[3]), cpu.run(q, k, v, dout=dout))


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_is_read_exactly_and_written_as_torch_rounds(cpu, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    if dtype == torch.bfloat16:  # subnormal floats are flushed, and the sum of the largest two overflows
        every = every.masked_fill((every.abs() < 1e-37) | (every.isfinite() & (every.abs() > 1e38)), 0)
    # Each batch row takes the mean of a number and its neighbour, or of a number and itself.
    v = torch.stack([every.repeat(2), torch.cat([every.roll(1), every])]).view(2, 512, 1, 256).transpose(0, 1)
    q = torch.zeros(512, 2, 1, 1, dtype=dtype)
    expected = v.double().mean(1).to(dtype)
    torch.testing.assert_close(cpu.attention(q, q, v)[:, 0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("size", [250, 576])
def test_wide_heads_are_as_accurate_as_narrow_ones(cpu, size):
    def errors(size):
        q, k, v, dout = torch.randn(4, 1, 100, 4, size)
        got, exact = cpu.run(q * 4, k, v, dout=dout), Expected(q * 4, k, v, None, dout).exact
        pairs = [(getattr(got, name), getattr(exact, name)) for name in ("out", "dq", "dk", "dv")]
        return torch.stack([(own - true).norm() / true.norm() for own, true in pairs])

    assert (errors(size) / errors(128)).max() < 1.1


@pytest.mark.each_cpu_level
@pytest.mark.parametrize("softcap", [1e-3, 50.0, 1e4])
def test_softcaps_of_any_size(cpu, softcap):
    q, k, v = cpu.inputs(1, 40, 60)
    dout, options = torch.randn_like(q), {"softcap": softcap, "scale": 0.7}
    results = cpu.run(q, k, v, dout=dout, **options)
    Expected(q, k, v, None, dout, **options).assert_matches(results, unit_normal=softcap > 1)


def test_the_largest_softcap_changes_nothing(cpu):
    q, k, v = cpu.inputs(1, 40, 60)
    assert_identical(cpu.run(q, k, v, dout=q, softcap=3e38), cpu.run(q, k, v, dout=q))


def test_an_unknown_level_is_refused(monkeypatch):
    monkeypatch.setenv("SPANATTN_CPU_LEVEL", "neon")
    with pytest.raises(ValueError, match=r'SPANATTN_CPU_LEVEL is "neon".* baseline'):
        spanattn.attention(*torch.zeros(3, 1, 1, 1))
