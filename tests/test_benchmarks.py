"""The benchmarks run, check their contenders and survive a lost job. No test looks at a time."""

import os
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from pathlib import Path
from unittest import mock

import onnxruntime
import pytest
import torch
from support import benchmark_jobs

ROOT = Path(__file__).parent.parent
# The benchmarks are not part of the installed package.
sys.path.append(str(ROOT))

from benchmarks import __main__ as command  # noqa: E402
from benchmarks import tuning  # noqa: E402
from benchmarks.compare import __main__ as compare_command  # noqa: E402
from benchmarks.compare import client, sides, turns  # noqa: E402
from benchmarks.harness import spells  # noqa: E402
from benchmarks.harness.job import Bench, Job  # noqa: E402
from benchmarks.harness.results import Recorder, Results, is_wrong  # noqa: E402
from benchmarks.harness.runner import Runner  # noqa: E402
from benchmarks.models import dlrm, encoders, reference  # noqa: E402
from benchmarks.ops.meta_hstu import META  # noqa: E402
from benchmarks.parts import jobs_by_part  # noqa: E402
from benchmarks.tables import chart, pages  # noqa: E402
from benchmarks.tables.models import TORCH_ENGINE  # noqa: E402

PAGES = "".join(page.read_text() for page in sorted(ROOT.glob("docs/benchmarks*.md")))


def run_jobs(folder, *jobs, seconds=120.0, seconds_alone=60.0):
    rows = []
    finished = Runner(jobs, folder, "cpu", 2, rows.append).run(seconds, seconds_alone)
    return finished, rows


def bench_here(folder, record=None):
    """Runs a job in this process, after the jobs that it needs."""
    return Bench(folder, "cpu", lambda kind, value: record(value) if kind == "record" else 1)


def test_a_lost_job_loses_only_itself_and_what_needs_it(tmp_path):
    finished, rows = run_jobs(
        tmp_path,
        Job("reads", benchmark_jobs.reads, ("writes",)),
        Job("orphan", benchmark_jobs.reads, ("dies",)),
        Job("raises", benchmark_jobs.raises),
        Job("dies", benchmark_jobs.dies),
        Job("hangs", benchmark_jobs.hangs_alone),
        Job("writes", benchmark_jobs.writes),
        seconds_alone=0.1,
    )
    assert not finished
    assert {row["job"]: row["failed"] for row in rows if "failed" in row} == {
        "orphan": "needs 'dies', which gave no result",
        "raises": "ValueError: bad luck",
        "dies": "its process ended with code 3",
        "hangs": "still timing after 0 s",
    }
    assert {"job": "reads", "text": "hello"} in rows
    assert {"job": "raises", "before": True} in rows


def test_other_jobs_stand_still_while_one_times(tmp_path):
    jobs = Job("ticks", benchmark_jobs.ticks), Job("watches", benchmark_jobs.watches)
    assert run_jobs(tmp_path, *jobs) == (True, [{"job": "watches", "ticks": 0}])


def test_the_deadline_ends_a_job_that_never_would(tmp_path):
    _, rows = run_jobs(tmp_path, Job("ticks", benchmark_jobs.ticks), seconds=0.3)
    assert rows == [{"job": "ticks", "failed": "not finished within 0.3 s"}]


def test_parts_run_at_toy_sizes_and_fill_the_page(tmp_path):
    # torch.compile takes half a minute on the CPU, and TensorRT needs a GPU.
    # The parts that load the server need wrk or take long, as do those with pretrained weights.
    left_out = {"tensorrt", "server", "overhead", "soak", "streaming", "streaming-soak"}
    parts = {
        part: [job for job in jobs if "compile" not in job.name]
        for part, jobs in jobs_by_part(tiny=True).items()
        if part not in left_out | {"generate-cpu", "agreement"}
    }
    names = {part: [job.name for job in jobs] for part, jobs in parts.items()}
    recorder = Recorder(tmp_path / "results", names)
    with mock.patch.dict(os.environ):
        for name, job in {job.name: job for jobs in parts.values() for job in jobs}.items():
            bench = bench_here(tmp_path, lambda row, name=name: recorder.add({"job": name, **row}))
            job.function(bench, *job.arguments)
    results = pages.read_parts(tmp_path / "results")
    assert results.keys() == parts.keys()
    for row in (row for part in results.values() for row in part.rows):
        assert not is_wrong(row), row
        if "median_us" in row and "ceiling" not in row and row["contender"] not in ("fill", "copy"):
            assert row["agrees"], row
    assert [row["error_from_run"] for row in results["encoder"].where(stage="serve")] == [0] * 3
    assert "| 4 x 24 skewed | 46% |" in pages.page_with_tables(PAGES, results)
    chart.draw_chart(pages.read_parts(command.RESULTS), tmp_path / "chart.svg")
    assert "Qwen3-0.6B, 2 x 8192" in (tmp_path / "chart.svg").read_text()


def test_a_wrong_output_is_noticed(tmp_path):
    bench, workload = bench_here(tmp_path), encoders.Workload(3, 20, skewed=True)
    reference.reference(bench, "t5-tiny", [workload])
    model, inputs = encoders.seeded_model("t5-tiny"), workload.inputs(encoders.SIZES["t5-tiny"])

    def agrees(output):
        return reference.checked(bench, "t5-tiny", workload, output)["agrees"]

    assert agrees(model(**inputs))
    assert not agrees(model(**inputs) * torch.nan)
    assert not agrees(model(inputs["input_ids"], torch.ones(3, 20)))
    model.get_submodule("model.encoder.block.0.layer.0.SelfAttention").get_parameter(
        "relative_attention_bias.weight"
    ).zero_()
    assert not agrees(model(**inputs))


def test_runs_beside_a_slow_probe_are_replaced(monkeypatch):
    def median_of(probes):
        monkeypatch.setattr(spells, "probe", iter(probes).__next__)
        return spells.median_valid_run(
            ({"median_us": t} for t in (5, 1, 2, 9, 7, 3, 4)).__next__, 3
        )

    monkeypatch.setattr(spells, "_quickest", mock.Mock(value=1.0))
    assert median_of([1, 1.2, 4, 1, 1, 1.1]) == {"median_us": 7, "probe": 1.1, "slow_runs": 2}
    with pytest.raises(spells.SlowSpellError, match="slow in 6 of 7 runs"):
        median_of([1, 1] + [4] * 6)


@pytest.mark.parametrize(
    ("times", "found"), [([1.1], 1.1), ([1.5, 1.2], 1.2), ([1.5, 1.4, 1], 1), ([4, 4, 4], 4)]
)
def test_a_probe_is_slow_only_if_no_rest_helps(monkeypatch, times, found):
    monkeypatch.setattr(spells, "_quickest", mock.Mock(value=1.0))
    monkeypatch.setattr(spells, "_matmul_milliseconds", matmuls := mock.Mock(side_effect=times))
    assert spells.probe() == found and matmuls.call_count == len(times)


def test_a_ratio_is_shown_and_a_wrong_output_gets_no_time():
    rows = [
        {"job": "a", "workload": "1 x 128", "contender": "torch.compile", "median_us": 600},
        {"job": "b", "workload": "1 x 128", "contender": TORCH_ENGINE, "median_us": 500},
        {"job": "c", "workload": "32 x 512", "contender": TORCH_ENGINE, "median_us": 777},
    ]
    rows[-1] |= {"agrees": False, "error": 0.5}
    page = pages.page_with_tables(PAGES, {"encoder": Results({}, rows)})
    assert "| 1 x 128 | n/a | 600 | 500 | n/a | n/a | 1.20 |" in page
    assert "777" not in page
    assert "wrong output from serrate torch bf16 at 32 x 512" in page


def test_a_peers_fastest_form_fills_the_recommenders_tables():
    def rows(*times):
        same = {"job": "a", "workload": "w"}
        return [same | {"contender": name, "median_us": us, "called_us": 999} for name, us in times]

    attention = rows(("no bias", 400), ("bias", 500), (META, 700), (META, 600))
    model = rows((dlrm.COMPILED, 900), (dlrm.COMPILED_APART, 450), (dlrm.ENGINE, 300))
    parts = {"recommenders": Results({}, attention), "dlrm": Results({}, model)}
    page = pages.page_with_tables(PAGES, parts)
    assert "| w | 400 | 500 | 0.80 | 600 | 1.50 |" in page
    assert "| w | 900 | 450 | 300 | 3.00 | 1.50 |" in page


def test_the_streamed_export_gives_hugging_faces_answer(tmp_path):
    model = encoders.seeded_model("t5-tiny")
    inputs = encoders.Workload(3, 20, skewed=True).inputs(encoders.SIZES["t5-tiny"])
    session = onnxruntime.InferenceSession(encoders.export_large(model, tmp_path / "model.onnx"))
    (found,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(found), model(**inputs))


def test_the_page_shows_the_kept_results():
    both = PAGES + (ROOT / "README.md").read_text()
    assert all(f"<!-- table: {name} -->" in both for name in pages.TABLES)
    assert pages.page_with_tables(PAGES, pages.read_parts(command.RESULTS)) == PAGES


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpus"], "there is no part 'cpus'; choose from"),
        (["--tiny"], "name a folder with --results"),
        (["--processes", "0"], "--processes is 0 but must be above 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("module", "names", "choices"), [sweep[:3] for sweep in tuning._SWEEPS])
def test_a_sweep_includes_the_kernels_own_choice(module, names, choices):
    constants = vars(import_module(f"serrate.plugins.{module}"))
    assert tuple(constants[name] for name in names.split()) in choices


def test_an_unknown_family_is_not_tuned():
    assert "'bmm' is not a family of kernels; choose from attention" in tuning.main(["bmm"])


def test_a_comparison_alternates_its_order():
    order = []
    takes = {side: [partial(order.append, f"{side}{n}") for n in (0, 1)] for side in "ab"}
    turns.take_turns(takes, seconds=-1)
    assert " ".join(order) == "a0 b0 b1 a1 b0 a0 a1 b1"


def test_a_comparison_sees_through_drift_and_an_outlier():
    theirs = [[1.0, 2.0, 4.0], [3.0, 1.0, 2.0], [1.0, 1.0, 1.0]]
    ours = [[1.03, 2.06, 40.0], [3.06, 1.02, 2.04], [1.04, 1.04, 1.04]]
    row = turns.compare(ours, theirs) | {"workload": "w", "agrees": True, "difference": 0}
    assert row["ratio"] == pytest.approx(1.03)
    assert row["process_ratios"] == pytest.approx([1.03, 1.02, 1.04])
    assert "1.030  0.012  1.020 to 1.040      9  equal" in turns.line(row)
    assert "WRONG" in turns.line(row | {"agrees": False, "difference": 0.5})


@pytest.mark.parametrize("inside", ["", "serrate"], ids=["checkout", "installation"])
def test_a_side_imports_its_own_serrate_or_fails(tmp_path, inside):
    packages = [tmp_path / "other" / inside / name for name in sides.FOLDERS]
    for package in packages:
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
    side = sides.linked_side("other", sides.source_in(tmp_path / "other"), tmp_path / "side")
    with side.process() as process:
        assert process.submit(sides.verified_origin, side.site).result() == packages[0].parent
        (packages[2] / "__init__.py").unlink()
        with pytest.raises(ImportError, match=r"serrate\.server comes from .*, not from"):
            process.submit(sides.verified_origin, side.site).result()


def test_a_folder_without_serrate_is_not_compared(tmp_path, capsys):
    with pytest.raises(SystemExit):
        compare_command.main(["--against", str(tmp_path), "--tiny"])
    assert "lacks plugins/, engine_builder/ or server/" in capsys.readouterr().err


def test_the_load_generator_counts_no_refusal_as_an_answer():
    paths = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            paths.append(self.path)
            self.send_response(int(self.path[1:]))
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        client.seconds_per_request(server.server_port, b"GET /200 HTTP/1.1\r\n\r\n", 3, 0)
        assert paths == ["/200"] * 6
        with pytest.raises(RuntimeError, match="the server answered 429"):
            client.seconds_per_request(server.server_port, b"GET /429 HTTP/1.1\r\n\r\n", 1, 0)
        server.shutdown()
