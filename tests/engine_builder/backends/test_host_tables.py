"""Tables that do not fit a GPU: which stay on the host, and that its kernels read them there."""

import gc
import weakref
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
from support.models.jagged import ops
from support.tensorrt import needs_any, needs_rtx, notes_of, steps_of
from torch import nn

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.backends import host_tables
from serrate.engine_builder.backends.host_tables import pinned_copy, tables_that_do_not_fit
from serrate.engine_builder.backends.tensorrt import compile as plans
from serrate.engine_builder.errors import BackendError
from serrate.engine_builder.graph.edit import redirect
from serrate.engine_builder.runtime import assemble
from serrate.engine_builder.sources.onnx_file import read_source

pytestmark = pytest.mark.filterwarnings("ignore")
MIB, WIDTH, SMALL_ROWS = 2**20, 128, 2048
LIMITS = {"max_batch_size": 8, "max_num_tokens": 64}


class Tables(nn.Module):
    """A bag and a lookup share a large table. Small whole numbers make every sum exact."""

    def __init__(self, mebibytes, tied=False):
        super().__init__()
        torch.manual_seed(0)
        rows, self.tied = mebibytes * MIB // (4 * WIDTH), tied
        self.large, self.small = (
            nn.Parameter(torch.randint(-4, 5, (count, WIDTH)).float(), requires_grad=False)
            for count in (rows, SMALL_ROWS)
        )

    def forward(self, history, lengths, item, tag):
        offsets = ops.lengths_to_offsets(lengths)
        pooled = ops.jagged_embedding_bag(self.large, history, offsets)
        batched = ops.table_batched_embedding_bag([self.large], history, offsets)
        y = torch.cat([pooled + self.large[item], batched + self.small[tag]], 1)
        return y[:, :WIDTH] @ self.large.T if self.tied else y

    def request(self, *lengths):
        history = torch.randint(len(self.large), (sum(lengths),))
        history[:1] = len(self.large) - 1
        item, tag = (torch.randint(len(t), (len(lengths),)) for t in (self.large, self.small))
        return {"history": history, "lengths": torch.tensor(lengths), "item": item, "tag": tag}

    def export(self, folder):
        example, path = self.request(2, 0, 3), folder / "model.onnx"
        axes = {name: {0: "ids" if name == "history" else "users"} for name in example}
        names = {"input_names": list(example), "output_names": ["y"], "dynamic_axes": axes}
        torch.onnx.export(self, tuple(example.values()), path, dynamo=False, **names)
        return path

    def assert_same(self, engine):
        for lengths in [(5, 0, 9), (20,), (1, 2, 3, 4, 5)] * 4:
            request = self.request(*lengths)
            assert torch.equal(engine.run(request)["y"], self(**request))


def moved(source, mebibytes):
    return [table.name for table in tables_that_do_not_fit(read_source(source), mebibytes * MIB)]


def test_the_largest_tables_move_until_the_runs_have_room(tmp_path):
    source = Tables(4).export(tmp_path)
    assert [moved(source, free) for free in (7, 6, 1)] == [[], ["large"], ["large", "small"]]


def test_a_table_that_a_matmul_reads_is_a_weight_like_any_other(tmp_path):
    source = Tables(4, tied=True).export(tmp_path)
    graph = read_source(source)
    # The exporter stored the matmul's transposed copy apart.
    (matmul,) = (node for node in graph.nodes if node.op == "MatMul")
    matmul.inputs[1] = graph.tensors()["large"]
    assert [table.name for table in tables_that_do_not_fit(graph, 5 * MIB)] == ["small"]
    # Nothing is pinned for an engine that cannot load.
    assert tables_that_do_not_fit(graph, 3 * MIB) == []


def test_each_load_says_what_it_pinned_and_closing_frees_it(tmp_path, monkeypatch, caplog):
    copies = []

    def copy(values, device):
        copies.append(weakref.ref(table := values.clone()))
        return table

    def keep(graph, device):
        pinned = host_tables.Pinned()
        for table in tables_that_do_not_fit(graph, 2 * MIB):
            redirect(table, host_tables.HostTable(table.name, table.values, pinned))
        return pinned

    model = Tables(4)
    with monkeypatch.context() as small_gpu:
        small_gpu.setattr(host_tables, "pinned_copy", copy)
        small_gpu.setattr(assemble, "keep_tables_on_host", keep)
        path = build_engine(model.export(tmp_path), backend="torch", **LIMITS)
        assert (
            "no room for the largest table (4.2 MB)" in notes_of(path) and "no room" in caplog.text
        )
        with load_engine(path) as engine:
            model.assert_same(engine)
            assert len(copies) == 2 and copies[1]() is not None
    assert copies[1]() is None
    assert "no room" not in "".join(load_engine(path).config.notes)


@needs_rtx
def test_no_plan_holds_a_table_that_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(plans, "_host_tables", lambda graph: tables_that_do_not_fit(graph, 2 * MIB))
    path = build_engine(Tables(4).export(tmp_path), backend="tensorrt", **LIMITS)
    assert notes_of(path).count("because its table does not fit the GPU") == 1
    assert "3 plugin calls between plans" in notes_of(path)
    assert MIB < sum(step["size"] for step in steps_of(path) if step["kind"] == "plan") < 4 * MIB


def test_a_table_past_the_hosts_memory_is_refused_before_it_is_pinned():
    pytest.importorskip("cuda.bindings", reason="needs cuda-bindings, which is for Linux")
    values = torch.zeros(1).expand(psutil.virtual_memory().total, 2)
    with pytest.raises(
        BackendError, match=r"fits neither the GPU nor the host.*--table-quantization"
    ):
        pinned_copy(values, torch.device("cuda", 0))


@contextmanager
def room_for(mebibytes):
    gc.collect()
    torch.cuda.empty_cache()
    cap, total = torch.cuda.memory_reserved() + mebibytes * MIB, torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(cap / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "precision"),
    [("torch", "fp32"), ("torch", "bf16"), pytest.param("tensorrt", "fp32", marks=needs_any)],
)
def test_a_gpu_reads_a_table_that_it_cannot_hold(backend, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    model = Tables(384)
    with room_for(128):
        path = build_engine(model.export(tmp_path), backend=backend, precision=precision, **LIMITS)
        assert "the GPU has no room for the largest table (" in notes_of(path)
        with load_engine(path) as engine:
            assert engine.config.check.errors["y"].own is not None
            model.assert_same(engine)
            assert engine.slow_steps() == [] and engine.graph_count
    with load_engine(path) as engine:
        assert "no room" not in "".join(engine.config.notes)
        model.assert_same(engine)


@pytest.mark.gpu
def test_pinned_memory_lasts_as_long_as_its_views_and_kernels():
    values = torch.arange(3 * MIB).view(-1, 3)
    table = pinned_copy(values, torch.device("cuda", torch.cuda.current_device()))
    view, storage = table[1:], weakref.ref(table.untyped_storage())
    del table
    assert torch.equal((view + 1).cpu(), values[1:] + 1) and storage() is not None
    torch.cuda._sleep(100_000_000)
    late = view + 1
    del view
    assert storage() is None
    np.testing.assert_array_equal(late.cpu(), values[1:] + 1)
