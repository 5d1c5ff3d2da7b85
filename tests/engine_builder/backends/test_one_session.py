"""On the CPU, an encoder's packing, attention and pooling are one ONNX Runtime session."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from support.graphs.pass_checks import assert_agrees, engine_of, padded_batch
from support.models.text import Encoder, export, tiny_model, tiny_onnx
from support.models.toy_encoder import Toy, distances, hide, hide_future, hide_padding, t5_bias

from serrate.engine_builder import EngineError, InputError, load_engine
from serrate.engine_builder.backends import attention_loop
from serrate.engine_builder.inspection.cli import main as inspect

PADS = {"bert": 0, "mpnet": 1, "t5": 0}


def steps_of(engine):
    return [step.label.split()[0] for program in engine.programs for step in program.steps]


@pytest.fixture(scope="module", params=PADS)
def encoder(request, tmp_path_factory):
    kind = request.param
    folder = tmp_path_factory.mktemp(kind)
    with engine_of(tiny_onnx(kind), folder, "onnxruntime", max_num_tokens=2000) as engine:
        yield engine, Encoder(tiny_model(kind)), PADS[kind]


def right_padded(lengths, pad):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, 96, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}


def test_it_is_one_session(encoder, capsys):
    engine = encoder[0]
    assert steps_of(engine) == ["listing", "If"]
    assert inspect([str(engine.path)]) == 0
    shown = capsys.readouterr().out
    assert shown.count("onnxruntime: ") == 1 and "plugin: " not in shown


@pytest.mark.parametrize("lengths", [[1], [12], [9, 9, 9], [7, 7, 3, 3, 3, 7, 1], [200, 200]])
def test_it_agrees_with_hugging_face(encoder, lengths):
    engine, model, pad = encoder
    assert_agrees(engine, model, right_padded(lengths, pad))


@pytest.mark.parametrize("scores", [2**23, 2 * 150 * 300, 2 * 150 * 40])
def test_holes_and_any_cut_into_blocks(encoder, scores, monkeypatch):
    engine, model, pad = encoder
    monkeypatch.setattr(attention_loop, "BLOCK_SCORES", scores)
    monkeypatch.setattr(attention_loop, "_FEWEST_QUERIES", 16)
    masked, whole = padded_batch(150, pad), right_padded([150] * 5, pad)
    both = {name: torch.cat([whole[name], masked[name], whole[name][:1]]) for name in whole}
    found = assert_agrees(engine, model, both)["last_hidden_state"]
    assert not found[both["attention_mask"] == 0].any()


@pytest.mark.parametrize("more", [0, 1, attention_loop._GROUP + 5])
def test_more_blocks_than_one_group_holds(more, tmp_path):
    model, rows = Toy(scores=one_way_bias), attention_loop._GROUP + more
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "onnxruntime", max_batch_size=rows, max_seq_len=50) as engine:
        assert steps_of(engine) == ["listing", "If"]
        assert_agrees(engine, model, right_padded([2 + row % 3 for row in range(rows)], 0))


def as_arrays(batch):
    return {name: tensor.numpy() for name, tensor in batch.items()}


def test_arrays_give_what_tensors_give_without_pytorch(encoder, monkeypatch):
    engine, _, pad = encoder
    for batch in (right_padded([12], pad), padded_batch(40, pad)):
        wanted, launches = engine.run(batch)["last_hidden_state"].numpy(), []
        # In another order, and by columns.
        arrays = {name: np.asfortranarray(a) for name, a in reversed(as_arrays(batch).items())}
        with monkeypatch.context() as patch:
            patch.delattr(torch, "from_numpy")
            found = engine.run(arrays, launched=partial(launches.append, 1))
        np.testing.assert_array_equal(found["last_hidden_state"], wanted, strict=True)
        assert launches


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": np.full((1, 3), -1)}, r"found -1 at \[0, 0\] in 'input_ids'"),
        ({"input_ids": np.ones((1, 3), np.int32)}, "'input_ids' is int32 but must be int64"),
        ({"input_ids": np.ones((1, 4), np.int64)}, "give them the same size"),
        ({"attention_mask": np.full((1, 3), 2)}, "a mask holds only 0 and 1"),
        ({"types": np.ones((1, 3), np.int64)}, "'types' is not an input"),
    ],
)
def test_bad_arrays_are_refused(encoder, changes, message):
    with pytest.raises(InputError, match=message):
        encoder[0].run(as_arrays(right_padded([3], 0)) | changes)


def test_arrays_are_the_callers_own_and_outlive_the_engine(tmp_path):
    model = Toy(head=lambda _, hidden, mask: (hidden, hidden))
    path = export(model, tmp_path / "model.onnx", output_names=["a", "b"])
    batch = right_padded([5], 0)
    with engine_of(path, tmp_path, "onnxruntime") as engine:
        wanted = assert_agrees(engine, model, batch)["a"].numpy()
        a, b = engine.run(as_arrays(batch)).values()
        engine.run(as_arrays(right_padded([2, 3], 0)))
    with pytest.raises(EngineError, match="is closed"):
        engine.run(as_arrays(batch))
    a[...] = 0
    np.testing.assert_array_equal(b, wanted)


def test_two_threads_share_a_run(encoder):
    built, model, pad = encoder
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        engine = load_engine(built.path)
    finally:
        torch.set_num_threads(threads)
    with engine:
        assert_agrees(engine, model, padded_batch(200, pad))


def test_padding_is_not_counted_against_the_limit(encoder):
    engine, model, pad = encoder
    assert_agrees(engine, model, right_padded([200] + [2] * 15, pad))
    with pytest.raises(InputError, match=r"has 2200 tokens .* at most 2000"):
        engine.run(right_padded([200] * 11, pad))


@pytest.mark.parametrize("length", [3000, 20_000, 100_000])
def test_a_block_grows_no_faster_than_its_sequence(length):
    heads = 12
    blocks, rows, _ = attention_loop._list_blocks([0, length], length, None, heads)
    queries, keys = blocks[:, 1] - blocks[:, 0], blocks[:, 3] - blocks[:, 2]
    assert queries.sum() == len(rows) == length and (keys == length).all()
    assert (queries * keys * heads).max() <= 256 * heads * length


@pytest.mark.parametrize("opset", [11, 12, 13, 20])
def test_opsets(opset, tmp_path):
    model = Toy()
    path = export(model, tmp_path / "model.onnx", opset_version=opset)
    with engine_of(path, tmp_path, "onnxruntime") as engine:
        assert steps_of(engine) == ["listing", "If"]
        for batch in (padded_batch(), right_padded([5], 0)):
            assert_agrees(engine, model, batch)


def one_way_bias(model, scores, mask):
    return hide_padding(model, scores + t5_bias(model, scores, False, 40), mask)


def window(model, scores, mask):
    return hide(scores, (mask[:, None, None, :] != 0) & (distances(scores).abs() < 5))


def capped(model, scores, mask):
    return hide_padding(model, 2 * (scores / 2).tanh(), mask)


@pytest.mark.parametrize(
    ("scores", "in_pytorch"),
    [(None, 0), (one_way_bias, 0), (hide_future, 2), (window, 2), (capped, 2)],
)
def test_other_attention_stays_a_step_of_its_own(scores, in_pytorch, tmp_path):
    model = Toy(scores=scores)
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "onnxruntime", max_seq_len=128) as engine:
        assert engine.config.plugins == {"jagged_attention": 2}
        assert steps_of(engine).count("jagged_attention") == in_pytorch
        assert_agrees(engine, model, padded_batch(100))


def test_layers_in_onnx_runtime_follow_layers_in_pytorch(tmp_path):
    layers = itertools.cycle([window, hide_padding])
    model = Toy(scores=lambda *arguments: next(layers)(*arguments))
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "onnxruntime", max_seq_len=128) as engine:
        assert steps_of(engine)[2:] == ["jagged_attention", "If"]
        for batch in (padded_batch(100), right_padded([5], 0)):
            assert_agrees(engine, model, batch)


def test_a_mask_that_is_computed_has_a_program_of_its_own(tmp_path):
    model = Toy(scores=lambda _, scores, mask: hide(scores, mask[:, None, None, :] > 0))
    with engine_of(export(model, tmp_path / "model.onnx"), tmp_path, "onnxruntime") as engine:
        assert [len(program.steps) for program in engine.programs] == [1, 2, 1]
        assert_agrees(engine, model, padded_batch())
