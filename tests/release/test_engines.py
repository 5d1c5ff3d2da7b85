"""Engine folders that releases wrote open whole. Never build these again."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from release.fixtures import DEVICES, assert_answers, cases_of, each_release
from release.surface import command
from support.tensorrt import needs_any

from serrate.engine_builder import EngineError, InputError, load_engine

TENSOR_ENGINES = ("bf16", "control_flow", "jagged", "sparse")
CPU_ENGINES = (*TENSOR_ENGINES, "embedder", "reranker")


def stored_config(path):
    return json.loads((path / "config.json").read_bytes())


def changed_copy(path, folder, **changes):
    copy = shutil.copytree(path, folder / path.name)
    (copy / "config.json").write_text(json.dumps(stored_config(path) | changes))
    return copy


def as_stored(value, stored):
    """`value` in the form of `stored`, read as a program would: fields by attribute."""
    if isinstance(stored, dict):
        read = value.__getitem__ if isinstance(value, dict) else lambda key: getattr(value, key)
        return {key: as_stored(read(key), item) for key, item in stored.items()}
    if isinstance(stored, list):
        return [as_stored(*pair) for pair in zip(value, stored, strict=True)]
    return value


def assert_runs(engine, path):
    for case in cases_of(path):
        assert_answers(engine.run(case.inputs).values(), case, engine.config.precision)


@pytest.mark.parametrize("device", DEVICES)
@each_release("path", *TENSOR_ENGINES)
def test_an_engine_gives_the_independent_answers(path, device):
    with load_engine(path, device) as engine:
        # On a GPU, shapes that recur go on to run in CUDA graphs.
        for _ in range(1 if device == "cpu" else 4):
            assert_runs(engine, path)
        assert engine.config.check.batchable == (path.name != "control_flow")
        assert bool(engine.graph_count) == (device == "cuda" and path.name != "control_flow")


@each_release("path", *CPU_ENGINES)
def test_config_has_all_that_was_stored(path):
    stored = stored_config(path)
    # A migration may raise it.
    del stored["format_version"]
    with load_engine(path, "cpu") as engine:
        assert as_stored(engine.config, stored) == stored


@each_release("path", *CPU_ENGINES)
def test_an_engine_from_another_device_passes_its_stored_check(path, tmp_path):
    stored = stored_config(path)["check"]
    copy = changed_copy(path, tmp_path, check=stored | {"device": "another", "batchable": False})
    with load_engine(copy, "cpu") as engine:
        check = engine.config.check
    assert (check.status, check.device) == ("passed", "CPU")
    assert check.batchable == stored["batchable"]
    assert check.batchable_across_lengths == stored["batchable_across_lengths"]


@pytest.mark.parametrize("device", DEVICES)
@each_release("path", "bf16")
def test_an_encoder_still_packs_its_tokens(path, device):
    inputs = cases_of(path)[-1].inputs
    mask = inputs["attention_mask"]
    with load_engine(path, device) as engine:
        assert mask.size > engine.config.limits.max_num_tokens
        assert not engine.run(inputs)["last_hidden_state"][mask == 0].any()
        with pytest.raises(InputError, match=str(mask.size)):
            engine.run(inputs | {"attention_mask": np.ones_like(mask)})


@pytest.mark.parametrize("device", DEVICES)
@each_release("path", "jagged")
def test_a_jagged_engine_still_checks_its_values(path, device):
    inputs = cases_of(path)[0].inputs
    with load_engine(path, device) as engine:
        for name, values in inputs.items():
            with pytest.raises(InputError, match=name):
                engine.run(inputs | {name: values + 20})


@each_release("path", *CPU_ENGINES, "tensorrt")
def test_inspect_engine_reads_the_folder(path, capsys):
    assert command("inspect-engine")([str(path)]) == 0
    shown, stored = capsys.readouterr().out, stored_config(path)
    plans = [name for name in stored["files"] if name.endswith(".plan")]
    assert bool(plans) == (path.name == "tensorrt")
    for word in (stored["backend"], stored["precision"], *stored["plugins"], *plans):
        assert word in shown


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@each_release("path", "tensorrt")
def test_a_tensorrt_engine_asks_for_a_gpu(path):
    with pytest.raises(EngineError, match="needs the GPU"):
        load_engine(path)


@each_release("path", "tensorrt")
def test_the_graph_that_tensorrt_would_compile_again_is_right(path, tmp_path):
    """Plans need a GPU, but the torch backend can run the graph and the check beside them."""
    with load_engine(changed_copy(path, tmp_path, backend="torch"), "cpu") as engine:
        assert engine.config.check.status == "passed"
        assert_runs(engine, path)


@pytest.mark.gpu
@needs_any
@each_release("path", "tensorrt")
def test_plans_from_elsewhere_are_compiled_and_checked_again(path, tmp_path, monkeypatch, caplog):
    from serrate.engine_builder.backends.tensorrt import current_platform

    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path))
    before = {file: file.read_bytes() for file in path.iterdir()}
    here, built_by = current_platform(), stored_config(path)["tensorrt"]
    with caplog.at_level(logging.WARNING, "serrate"), load_engine(path) as engine:
        assert (engine.config.backend, engine.config.tensorrt) == ("tensorrt", here)
        assert engine.config.check.status == "passed" and engine.config.check.batchable
        assert_runs(engine, path)
    if as_stored(here, built_by) != built_by:
        assert all(side in caplog.text for side in (*built_by.values(), here.version, here.gpu))
    assert {file: file.read_bytes() for file in path.iterdir()} == before
