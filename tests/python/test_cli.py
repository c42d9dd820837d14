"""The command line, and the benchmark's own arithmetic."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread
from safetensors.torch import save_file

import spanattn
from spanattn import masks
from spanattn._runtime.library import library
from spanattn.cli import bench, demo, main
from spanattn.cli.bench import timing
from spanattn.cli.bench.patterns import Shape
from spanattn.cli.bench.peers import Peer, external, flex, pytorch
from spanattn.cli.bench.planning import folded_spans
from spanattn.cli.bench.problem import Contender
from spanattn.cli.bench.race import _ours
from spanattn.cli.bench.reference import Reference
from spanattn.cli.bench.workloads import WAN_480P, WAN_720P, Workload, causal, neighborhood, workloads
from spanattn.cli.expression import parse_mask

CPU = torch.device("cpu")
QUICK = ["--device", "cpu", "--turns", "1", "--turn-ms", "1"]
SMALL = {workload.name: workload for workload in workloads(CPU)}
ONE_OF_EACH_PATTERN = [
    "wan-cross",
    "nbhd-480p",
    "top-k",
    "gqa128-8k-causal",
    "varlen128",
    "varlen192-causal",
    "packed-docs",
    "window-1k",
    "custom-mask",
    "decode-batch",
    "decode-mixed",
]


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def run_bench(cli, tmp_path):
    def run(*arguments):
        status, out, _ = cli("bench", *QUICK, "--json", tmp_path / "results.json", *arguments)
        return status, out, json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))

    return run


def spoil_attention(monkeypatch, spoil):
    attention = spanattn.attention
    monkeypatch.setattr(spanattn, "attention", lambda *args, **options: spoil(attention(*args, **options)))


def dense_cells(problem):
    shape, mask = problem.shape, problem.pattern.mask()
    mask = masks.window(None, None) if mask is None else mask
    return mask.to_dense(shape.queries, shape.keys).expand(shape.batch, shape.heads, -1, -1)


def test_eight_bits_are_not_timed_where_full_precision_would_run(run_bench):
    status, out, record = run_bench("--precision", "8bit", "--peers", "none", "wan-cross")
    assert status == 0
    assert record["results"][0]["outcomes"]["8bit"]["status"] == "unsupported"
    assert "8bit is not timed on wan-cross" in out


def test_eight_bits_show_their_error_beside_their_speed(run_bench, tmp_path, monkeypatch):
    attention, explain = spanattn.attention, spanattn.explain
    monkeypatch.setattr(
        spanattn, "attention", lambda *a, precision, **o: attention(*a, **o) * (1.25 if precision == "8bit" else 1)
    )
    monkeypatch.setattr(spanattn, "explain", lambda *a, precision, **o: replace(explain(*a, **o), precision=precision))
    save_file({name: torch.randn(1, 64, 2, 16) for name in "qkv"}, file := tmp_path / "own.safetensors")
    status, out, record = run_bench("--precision", "8bit", "--inputs", file, "--plot", tmp_path / "chart.png")
    outcome = record["results"][0]["outcomes"]["8bit"]
    assert (status, outcome["error"]) == (0, pytest.approx(0.25, rel=1e-3))
    assert outcome["ms"] > 0
    assert "2.5e-01" in out
    # On the built-in rows the error has a bound.
    status, out, _ = run_bench("--precision", "8bit", "--peers", "none", "wan-cross")
    assert status == 1
    assert "8bit wrong" in out


def test_runs_as_a_module():
    environment = os.environ | {"PYTHONPATH": str(Path(spanattn.__file__).parents[1])}
    command = [sys.executable, "-m", "spanattn", "mask", "nonsense"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "nonsense is not a mask" in done.stderr


def test_info_names_every_back_end_and_why_it_is_unusable(cli):
    status, out, _ = cli("info")
    assert status == 0
    words = " ".join(out.split())
    assert f"spanattn {spanattn.__version__}" in words
    for backend in spanattn.backends():
        assert f"{backend.name} {'usable' if backend.usable else f'unusable: {backend.reason}'}" in words


def test_demo_draws_checks_and_fails_when_wrong(cli, monkeypatch):
    monkeypatch.setattr(demo, "_CPU_SHAPE", Shape(1, 1600, 1600, 1, 1, 16, 16))
    monkeypatch.setattr(demo, "Method", lambda: timing.Method(1, 1))
    status, out, _ = cli("demo", "--device", "cpu")
    assert status == 0
    assert all(text in out for text in ("█·", "agree with float64", "x PyTorch"))
    spoil_attention(monkeypatch, lambda out: out * 1.02)
    status, out, _ = cli("demo", "--device", "cpu")
    assert status == 1
    assert "agree with float64" not in out


@pytest.mark.parametrize(
    ("text", "expected", "size"),
    [
        ("causal", masks.causal(), None),
        ("window(2, None) & causal(align='top_left')", masks.window(2, 0), None),
        ("causal & window(1, 0) | window(-5, 5)", masks.window(1, 0) | masks.window(-5, 5), None),
        ("causal & packed([0, 3, 8])", masks.packed([0, 3, 8]) & masks.causal(), (8, 8)),
        ("blocks([[1, 0]], (8, 4))", masks.spans([[0, 8]], [[0, 4]]), (8, 8)),
    ],
)
def test_mask_expressions(text, expected, size):
    mask, stated_size = parse_mask(text)
    assert torch.equal(mask.to_dense(8, 8), expected.to_dense(8, 8))
    assert stated_size == size


def test_mask_draws_text_and_png(cli, tmp_path):
    assert cli("mask", "causal", "--tokens", 2, "--keys", 3)[1].startswith("██·\n███\n2 queries down, 3 keys")
    assert cli("mask", "neighborhood(32760, 21)", "--png", tmp_path / "mask.png", "--width", 64)[0] == 0
    assert imread(tmp_path / "mask.png").shape[:2] == (64, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mask", "causal &"], "cannot read"),
        (["mask", "causal + causal"], "combined with & and |"),
        (["mask", "print('ran')"], "is not a mask"),
        (["mask", "window(print('ran'), 0)"], "is not a number"),
        (["mask", "window(3)"], "window(left, right, align, shift): missing"),
        (["mask", "window(-1, 0)"], "None"),
        (["mask", "packed([100, 400])"], "0"),
        (["mask", "packed([0, 4]) | causal"], "holds masks.packed"),
        (["bench", "wan-1080p"], "matches 'wan-1080p'"),
        (["bench", "--skip", "*"], "no row to run"),
        (["bench", "--peers", "cudn"], "--peers names 'cudn'"),
        (["bench", "--scale", "0"], "needs --inputs"),
        (["bench", "--link-gbs", "9"], "--link-gbs needs --scaling"),
        (["bench", "--scaling", "--peers", "none"], "--peers is for one device"),
        (["bench", "--scaling", "--pass", "bwd"], "only --pass fwd"),
        ([], "spanattn: error: the following arguments are required"),
        (["benchmark"], "invalid choice"),
        (["info", "--verbose"], "unrecognized arguments: --verbose"),
        (["bench", "--turns", "0"], "spanattn bench: error: argument --turns: '0' is not a positive"),
        (["bench", "--turn-ms", "9" * 400], "below 2^31"),
        (["bench", "--scaling", "--link-gbs", "fast"], "'fast' is not a positive number"),
        (["bench", "--device", "cpu", "--backend", "sm80"], "sm80 cannot run on"),
        (["bench", "--inputs", "a", "--inputs", "b", "--json", "a"], "only once"),
        (["bench", "--inputs", "a", "--scale", "1e39"], "finite in float32"),
        (["bench", "--inputs", "a" * 300], "no such file"),
        (["bench", "--inputs", "two\nlines"], "no such file"),
        (["bench", "--inputs", "."], "not a file"),
        (["bench", "--json", "a" * 300], "name too long"),
        (["bench", "--json", "."], "cannot write"),
        (["bench", "--json", "absent/"], "cannot write"),
        (["bench", "--plot", "absent/chart.png"], "cannot write"),
        (["mask", "causal", "--png", "/dev/full"], "cannot write /dev/full: No space"),
        (["mask", "padded([3, 4], [3, 4])", "--batch", "2"], "batch"),
        (["mask", "packed([0, 10000000000000000000000])"], "error"),
        (["mask", "causal" + " & causal" * 5000], "recursion"),
    ],
)
def test_mistakes_get_one_line_and_status_2(cli, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_full_disk_gets_one_line(cli):
    status, _, err = cli("bench", *QUICK, "small-call", "--peers", "none", "--json", "/dev/full")
    assert (status, err.splitlines()[-1]) == (
        2,
        "spanattn bench: error: cannot write /dev/full: No space left on device",
    )


def test_a_closed_pipe_ends_it_quietly(cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w", encoding="utf-8") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert cli("mask", "causal") == (141, "", "")


@pytest.mark.parametrize(("name", "plans"), [("nbhd-480p", 1), ("packed-docs", 3)])
def test_only_rows_that_say_so_plan_at_every_call(monkeypatch, name, plans):
    made, plan = [], library.spanattn_plan
    monkeypatch.setattr(library, "spanattn_plan", lambda call: (made.append(None), plan(call))[1])
    call = _ours(SMALL[name].build(CPU)).call
    for _ in range(3):
        call()
    assert len(made) == plans


def test_list_follows_globs_and_pass(cli):
    out = cli("bench", "--list", "--pass", "both", "wan-*", "determ*", "--skip", "*cross")[1]
    rows = [" ".join(line.split()[:2]) for line in out.splitlines()]
    assert rows == ["wan-480p fwd", "wan-480p bwd", "wan-720p fwd", "deterministic bwd"]


@pytest.mark.parametrize("name", ONE_OF_EACH_PATTERN)
def test_patterns_count_and_show_the_cells_of_their_masks(name):
    problem = SMALL[name].build(CPU)
    expected = dense_cells(problem)
    batch, head, query, key = map(torch.arange, expected.shape)
    visible = problem.pattern.visible(batch[:, None, None, None], head[:, None, None], query[:, None], key)
    assert torch.equal(visible.expand_as(expected), expected)
    cells, shape = int(expected.sum()), problem.shape
    assert problem.operations() == 2 * cells * (shape.head_size + shape.value_size)
    assert replace(problem, backward=True).operations() == 2 * cells * (3 * shape.head_size + 2 * shape.value_size)


def test_full_size_patterns():
    full_size = {workload.name: workload for workload in workloads(torch.device("cuda"))}

    def pattern(name):
        return full_size[name].pattern(full_size[name].shape, CPU)

    assert pattern("nbhd-480p").keep.sum() == 24_211
    assert pattern("top-k").keep.sum(-1).unique().tolist() == [51]
    assert pattern("varlen128").packing.k_offsets.diff().tolist() == [5210, 6950]
    assert pattern("window-1k").cells(replace(WAN_480P, heads=1)) == 32768 * 1024 - 1023 * 1024 // 2
    assert len(folded_spans(neighborhood(WAN_720P, CPU, [1.0, 0.5, 0.056]), WAN_720P)[0]) == 40 * 78_002


@pytest.mark.parametrize("name", ["nbhd-480p", "top-k", "window-1k"])
def test_flex_is_given_the_same_cells_with_every_whole_block_marked_full(name):
    problem = SMALL[name].build(CPU)
    block_mask = flex.block_mask_builder(problem)()

    def listed(counts, columns):
        in_use = torch.arange(columns.shape[-1]) < counts[..., None]
        return torch.zeros_like(in_use).scatter(-1, columns.long(), in_use)

    def to_cells(blocks):
        return blocks.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :tokens, :tokens]

    tokens = problem.shape.queries
    partly = listed(block_mask.kv_num_blocks, block_mask.kv_indices)
    fully = listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    kept = block_mask.mask_mod(torch.tensor(0), torch.tensor(0), torch.arange(tokens)[:, None], torch.arange(tokens))
    expected = dense_cells(problem)
    assert torch.equal((to_cells(fully) | (to_cells(partly) & kept)).expand_as(expected), expected)
    share = torch.nn.functional.avg_pool2d(expected.float(), 128, ceil_mode=True)
    assert torch.equal(partly.expand_as(share), (share > 0) & (share < 1))


@pytest.mark.parametrize("name", ["nbhd-480p", "varlen128-causal", "window-1k", "gqa128-8k-causal"])
def test_magi_is_given_the_same_cells(name):
    problem = SMALL[name].build(CPU)
    expected = torch.block_diag(*dense_cells(problem)[:, 0])
    assert torch.equal(masks.spans(*external.magi_slices(problem).values()).to_dense(*expected.shape)[0, 0], expected)


@pytest.mark.parametrize("spoiled", range(3))
def test_the_reference_checks_each_gradient(spoiled):
    problem = Workload("", Shape(3, 90, 90, 4, 2, 8, 8), causal, dtype=torch.float64).build(CPU, backward=True)
    reference, sdpa = Reference(problem), pytorch.own_choice(problem)
    gradients = torch.autograd.grad(sdpa.arrange(sdpa.call()), (problem.q, problem.k, problem.v), reference.dout)
    assert reference.error(gradients) < 1e-12
    gradients[spoiled].mul_(1.01)
    assert reference.error(gradients) == pytest.approx(0.01)


def test_a_turn_runs_untimed_and_then_timed(monkeypatch):
    calls = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: len(calls) / 100)
    stopwatch = timing.Stopwatch(lambda: calls.append(None), CPU, timing.Method(turn_ms=200))
    before = len(calls)
    stopwatch.take_turn()
    assert len(calls) - before == 2 * 20
    assert stopwatch.median_ms() == pytest.approx(10)


def test_bench_checks_pages_and_counts_the_keys_in_use(run_bench):
    status, _, document = run_bench("decode-paged", "decode-mixed", "decode-4", "prefill-paged", "--peers", "sdpa")
    rows = {row["name"]: row["outcomes"] for row in document["results"]}
    assert (status, len(rows)) == (0, 4)
    assert rows["decode-paged"]["sdpa"]["note"] == "is not timed on paged, 8-bit or listed keys"
    mixed = rows["decode-mixed"]["spanattn"]
    assert mixed["speed"] == pytest.approx((2 + 2040) * 2 * 128 * 2 / mixed["ms"] / 1e6)


def test_bench_reports_as_table_json_and_chart(run_bench, tmp_path):
    names = ["wan-cross", "decode-long", "small-call"]
    status, out, document = run_bench(*names, "plan-*", "--plot", tmp_path / "chart.png")
    assert status == 0
    assert [row["name"] for row in document["results"]] == names
    assert [row["unit"] for row in document["results"]] == ["GFLOP/s", "GB/s", "µs"]
    assert (document["method"]["turns"], document["versions"]["torch"]) == (1, torch.__version__)
    row = document["results"][0]
    ours, sdpa = row["outcomes"]["spanattn"], row["outcomes"]["sdpa"]
    assert ours["speed"] == pytest.approx(4 * 2047 * 32 * 2 * 128 / ours["ms"] / 1e6)
    assert row["ratio_to_pytorch"] == pytest.approx(sdpa["ms"] / ours["ms"])
    assert 0 < ours["error"] < 3.7e-3
    assert row["outcomes"]["cudnn"]["status"] == "unsupported"
    folded = document["planning"][-1]
    assert folded["share_of_attention"] == pytest.approx(folded["ours"]["ms"] / folded["attention_ms"])
    assert all(text in out for text in (*names, "plan-window-1m", row["backend"]))
    assert imread(tmp_path / "chart.png").std() > 0


@pytest.mark.parametrize(
    ("name", "measure", "expected"),
    [
        ("x20", lambda scores: scores.std(), 20),
        ("fp16-x15", lambda scores: scores.std(), 15),
        ("x40-few-heads", lambda scores: scores[0].std() / scores[1].std(), 40),
        ("sink", lambda scores: scores[..., 200].mean() - scores[..., 201].mean(), 100),
        ("own-key", lambda scores: scores.diagonal(0, 1, 2).mean() - scores.diagonal(1, 1, 2).mean(), 100),
        ("rise-1000", lambda scores: scores[..., -1].mean() - scores[..., 0].mean(), 1000),
        ("near-8000", lambda scores: scores.min(), 8000),
    ],
)
def test_score_rows_have_the_scores_that_they_are_named_for(name, measure, expected):
    def scores(problem):
        return torch.einsum("ihd,jhd->hij", problem.q[0].float(), problem.k[0].float()) / 128**0.5

    problem = replace(SMALL[f"scores-{name}"], shape=Shape(1, 256, 256, 2, 2)).build(CPU)
    assert measure(scores(problem)) == pytest.approx(expected, rel=0.02)
    assert scores(problem.unit_normal).std() == pytest.approx(1, rel=0.02)


def test_score_rows_are_timed_beside_unit_normal_inputs(run_bench):
    status, out, document = run_bench("scores-x40-causal", "--peers", "sdpa")
    (row,) = document["results"]
    assert (status, list(row["outcomes"])) == (0, ["spanattn", "sdpa"])
    assert f" {row['outcomes']['spanattn']['ms'] / row['unit_normal_ms']:.2f} " in out


def test_bench_times_backward_and_dropout(run_bench):
    status, _, document = run_bench("--pass", "bwd", "dropout", "varlen192-causal", "--peers", "none")
    assert status == 0
    assert [(row["direction"], list(row["outcomes"])) for row in document["results"]] == [("bwd", ["spanattn"])] * 2


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda out: out * 1.01, "wrong"),
        (lambda out: out.index_fill(1, torch.tensor(1), torch.nan), "wrong"),
        (lambda out: out.view(7), "failed"),
    ],
)
def test_our_bad_result_is_never_timed_and_fails_the_run(run_bench, monkeypatch, spoil, status):
    spoil_attention(monkeypatch, spoil)
    exit_status, out, document = run_bench("wan-cross", "small-call")
    assert exit_status == 1
    ours = [row["outcomes"]["spanattn"] for row in document["results"]]
    assert [(outcome["status"], outcome["ms"]) for outcome in ours] == [(status, None)] * 2
    assert f"wan-cross: spanattn {status}" in out


def test_a_bad_peer_spoils_only_its_own_cell(run_bench, monkeypatch):
    def tires(problem):
        sdpa = pytorch.own_choice(problem)
        outputs = [sdpa.call()] * 2
        return replace(sdpa, call=outputs.pop)

    peers = {
        "crashes": lambda problem: 1 / 0,
        "lies": lambda problem: Contender(lambda: problem.q),
        "tires": tires,
        "works": pytorch.own_choice,
    }
    monkeypatch.setattr(bench, "PEERS", [Peer(name, name, "math.pi", prepare) for name, prepare in peers.items()])
    status, out, document = run_bench("small-call")
    row = document["results"][0]
    assert status == 0
    assert [outcome["status"] for outcome in row["outcomes"].values()] == ["ok", "failed", "wrong", "failed", "ok"]
    assert [name for name, outcome in row["outcomes"].items() if outcome["ms"]] == ["spanattn", "works"]
    assert row["ratio_to_pytorch"] is None
    assert row["ratio_to_best"] > 0
    assert "crashes failed: ZeroDivisionError" in out


def test_an_interrupted_run_keeps_its_finished_rows(run_bench, monkeypatch):
    def interrupt_small_call(out):
        if out.shape[1] == 256:
            raise KeyboardInterrupt
        return out

    spoil_attention(monkeypatch, interrupt_small_call)
    status, out, document = run_bench("wan-cross", "small-call")
    assert (status, [row["name"] for row in document["results"]]) == (130, ["wan-cross"])
    assert "wan-cross" in out


def test_ring_4_runs_in_chunks_beside_a_peer_that_merges(run_bench, monkeypatch):
    counts, chunked_attention = set(), spanattn.chunked_attention
    monkeypatch.setattr(
        spanattn, "chunked_attention", lambda *qkv, **_: (counts.add(len(qkv[1])), chunked_attention(*qkv))[1]
    )
    status, _, document = run_bench("ring-4", "--peers", "sdpa,flex")
    statuses = {who: outcome["status"] for who, outcome in document["results"][0]["outcomes"].items()}
    assert (status, counts, statuses) == (0, {4}, {"spanattn": "ok", "sdpa": "ok", "flex": "unsupported"})


def test_scaling_is_labelled_an_estimate_and_follows_the_link(run_bench):
    status, out, document = run_bench("cp-full", "--scaling", "--ranks", "4", "--tokens", "512", "--link-gbs", "1e-5")
    assert status == 0
    assert "ESTIMATE" in out
    ring, hybrid = document["estimates"]
    assert (ring["strategy"], hybrid["strategy"], ring["imbalance"]) == ("ring", "hybrid", 1)
    assert ring["received_mb"] == 384 * 2 * 2 * 128 * 2 / 1e6
    for estimate in (ring, hybrid):  # so slow a link is all that counts
        assert estimate["estimated_ms"] == pytest.approx(estimate["received_mb"] / 1e-5, rel=0.01)


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(spanattn.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_bench_under_torchrun(tmp_path):
    options = ["--pass", "both", "--tokens", 600, "--json", tmp_path / "results.json"]
    out = torchrun("-m", "spanattn", "bench", "cp-causal", *QUICK, *options)
    assert out.count("x one device") == 1
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    rows = [(row["direction"], row["strategy"]) for row in results if row["passed"] and row["speedup"] > 0]
    assert rows == [("fwd", "ring"), ("fwd", "ulysses"), ("bwd", "ring"), ("bwd", "ulysses")]


def test_the_torchrun_example():
    out = torchrun(Path(__file__).parents[2] / "examples" / "context_parallel.py")
    assert float(out.split()[-1]) < 1e-5


def qkv(prefix="", q=(2, 9, 4, 8), k=(2, 6, 2, 8), v=(2, 6, 2, 16)):
    return {prefix + name: torch.randn(shape) for name, shape in zip("qkv", (q, k, v), strict=True)}


def test_inputs_run_as_stored_in_natural_order_and_are_checked_on_all_rows(run_bench, tmp_path):
    save_file(qkv("layer10.") | qkv("layer2.") | {"other": torch.zeros(1)}, tmp_path / "in.safetensors")
    status, _, document = run_bench("--inputs", tmp_path / "in.safetensors", "--causal", "--scale", 2, "--pass", "both")
    assert status == 0
    assert [row["name"] for row in document["results"]] == ["layer2", "layer2", "layer10", "layer10"]
    for row in document["results"]:
        assert (row["dtype"], row["checked_rows"], row["outcomes"]["sdpa"]["status"]) == ("float32", "all", "ok")


@pytest.mark.parametrize("flag", ["--json", "--plot"])
@pytest.mark.parametrize("output", ["in", "./folder/../in", "symbolic", "hard", "folder/up/in"])
def test_an_output_never_overwrites_the_input(cli, tmp_path, monkeypatch, flag, output):
    monkeypatch.chdir(tmp_path)
    save_file(qkv(), "in")
    before = Path("in").read_bytes()
    os.mkdir("folder")
    os.symlink("in", "symbolic")
    os.link("in", "hard")
    os.symlink("..", "folder/up")
    status, out, err = cli("bench", *QUICK, "--inputs", tmp_path / "symbolic", flag, output)
    assert (status, out, err.count("\n"), Path("in").read_bytes()) == (2, "", 1, before)
    assert "would overwrite --inputs" in err


def test_two_outputs_never_share_a_file_that_is_yet_to_be_made(cli, tmp_path):
    (tmp_path / "link").symlink_to("new")
    status, _, err = cli("bench", *QUICK, "small-call", "--json", tmp_path / "new", "--plot", tmp_path / "link")
    assert (status, (tmp_path / "new").exists()) == (2, False)
    assert "would overwrite --json" in err


@pytest.mark.parametrize(
    ("q", "kv", "shape"),
    [
        ((1, 2, 9, 8), (1, 2, 9, 8), "9 tokens x 2 heads"),
        ((4, 1, 8), (2, 9, 8), "1 by 9 tokens x 4/2 heads"),
        ((1, 4, 12, 8), (1, 4, 3, 8), "12 by 3 tokens x 4 heads"),
    ],
)
def test_heads_that_outnumber_tokens_need_the_layout_flag(cli, tmp_path, q, kv, shape):
    save_file(qkv(q=q, k=kv, v=kv), tmp_path / "in")
    status, out, err = cli("bench", "--list", "--inputs", tmp_path / "in")
    assert (status, out) == (2, "")
    assert all(text in err for text in ("outnumber", "--layout bhsd"))
    status, out, _ = cli("bench", "--list", "--inputs", tmp_path / "in", "--layout", "bhsd")
    assert status == 0
    assert shape in out


def test_a_stated_layout_is_believed_with_a_note_and_a_decoding_step_needs_none(cli, tmp_path):
    save_file(qkv(q=(2, 9, 8), k=(2, 9, 8), v=(2, 9, 8)), tmp_path / "in")
    status, out, err = cli("bench", "--list", "--inputs", tmp_path / "in", "--layout", "bshd")
    assert (status, "2 tokens x 9 heads" in out, "9 heads outnumber its 2 tokens" in err) == (0, True, True)
    save_file(qkv(q=(2, 1, 4, 8)), tmp_path / "step")
    assert cli("bench", "--list", "--inputs", tmp_path / "step")[::2] == (0, "")


def test_inputs_options_reach_the_call(run_bench, tmp_path, monkeypatch):
    calls, attention = [], spanattn.attention

    def recording(q, k, v, mask, **options):
        calls.append((q.shape, q.dtype, mask.to_text(2, 2), options["scale"]))
        return attention(q, k, v, mask, **options)

    monkeypatch.setattr(spanattn, "attention", recording)
    save_file(qkv(q=(4, 9, 8), k=(2, 9, 8), v=(2, 9, 8)), tmp_path / "mine.safetensors")
    options = ["--layout", "bhsd", "--dtype", "bfloat16", "--causal", "--scale", 0.5]
    status, _, document = run_bench("--inputs", tmp_path / "mine.safetensors", *options)
    assert (status, document["results"][0]["name"]) == (0, "mine")
    assert set(calls) == {((1, 9, 4, 8), torch.bfloat16, "█·\n██", 0.5)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"not safetensors", "as safetensors"),
        ({"query": torch.zeros(1)}, "holds query; it needs q, k and v"),
        ({"a.q": torch.zeros(1), "a.v": torch.zeros(1)}, "lacks a.k"),
        (qkv(q=(9, 8)), "q is [9, 8]"),
        (qkv(q=(2, 0, 4, 8)), "no size of 0"),
        (qkv(q=(2, 9, 3, 8)), "3 heads must be a multiple of k's 2"),
        (qkv(q=(2, 9, 4, 4)), "same batch and head size"),
        (qkv(v=(2, 5, 2, 8)), "k and v must have the same"),
        (qkv() | {"k": torch.zeros(2, 6, 2, 8, dtype=torch.int32)}, "k is torch.int32"),
        (qkv() | {"k": torch.zeros(2, 6, 2, 8, dtype=torch.float16)}, "choose one with --dtype"),
        (qkv() | {"k": torch.full((2, 6, 2, 8), torch.nan)}, "k holds NaN"),
    ],
)
def test_bad_inputs_are_explained(cli, tmp_path, content, message):
    path = tmp_path / "in.safetensors"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        save_file(content, path)
    status, out, err = cli("bench", "--inputs", path)
    assert (status, out) == (2, "")
    assert message in err


def test_the_top_blocks_row_is_checked_and_timed_beside_its_attention(run_bench):
    status, _, document = run_bench("top-blocks")
    (row,) = document["planning"]
    assert status == 0
    assert 0 < row["ours"]["error"] < 3.7e-3
    assert row["share_of_attention"] == row["ours"]["ms"] / row["attention_ms"]
