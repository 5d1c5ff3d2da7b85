"""`serve-engine` given a model in place of an engine."""

import fcntl
import os
import shutil
import signal
import time
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from support.models.sentence import TEXTS, save_bert
from support.servers.serving import serving

from serrate.server import hub
from serrate.server.core.errors import ServeError
from serrate.server.hub import CachedEngine, needs_building


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


@pytest.fixture
def model(tmp_path):
    """It looks like a model, but would not build."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def folder_for(model, device="cpu"):
    return CachedEngine(str(model), device).folder


def test_a_model_is_built_once_and_served_under_its_name(tmp_path, capfd):
    from sentence_transformers import CrossEncoder

    model = save_bert(tmp_path / "tiny-v1.5", labels=1)
    second = CachedEngine(str(model), "cpu")
    (killed := second.folder.with_name(".building-0")).mkdir(parents=True)
    with serving(f"{model}/", "--device", "cpu", wait=False) as server:
        assert server.process.stdout.readline().startswith("Building ")
        assert server.http.get("/v2/health/live").status_code == 200
        assert server.http.get("/v2/health/ready").status_code == 503
        second.build_if_missing()
        waiting, chosen = capfd.readouterr().out.splitlines()
        assert waiting.startswith("Waiting for another") and not killed.exists()
        assert "on CPU: onnxruntime, fp32; at most 64 texts" in server.process.stdout.readline()
        server.wait_until_ready()
        body = {"model": "tiny-v1.5", "query": "the", "documents": TEXTS[1:]}
        rows = server.http.post("/v1/rerank", json=body).json()["results"]
    found = [row["relevance_score"] for row in sorted(rows, key=lambda row: row["index"])]
    expected = CrossEncoder(str(model), device="cpu").predict([("the", t) for t in TEXTS[1:]])
    # This is the least that the build's check allows in fp32.
    assert np.linalg.norm(found - expected) < 5e-5 * np.linalg.norm(expected)
    CachedEngine(str(model), "cpu").build_if_missing()
    assert capfd.readouterr().out.splitlines() == [chosen]


def test_a_signal_ends_the_build_and_leaves_no_engine(model, cache):
    with serving(model, "--device", "cpu", wait=False) as server:
        assert server.process.stdout.readline().startswith("Building ")
        time.sleep(0.2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    (left,) = cache.glob("engines/*/*")
    # A build that was still running would hold this lock.
    with open(left.with_name("lock")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_each_precision_is_tried_before_it_gives_up(model, monkeypatch, capfd):
    monkeypatch.setattr(hub, "_CPU", hub.Recipe(("fp1", "fp2"), 1, 1))
    with pytest.raises(ServeError, match="did not build"):
        CachedEngine(str(model), "cpu").build_if_missing()
    errors = capfd.readouterr().err
    assert errors.index("invalid choice: 'fp1'") < errors.index("invalid choice: 'fp2'")


def test_a_cache_that_cannot_be_written_is_named(model, cache):
    cache.touch()
    with pytest.raises(ServeError, match="SERRATE_CACHE_DIR"):
        CachedEngine(str(model), "cpu").build_if_missing()


def test_a_wrong_path_to_an_engine_is_not_taken_for_a_model(model, tmp_path):
    assert needs_building("owner/name") and needs_building("model")
    for path in ("absent", "absent/a.engine", "model/absent", "./a/b", "a/b/c", "/a/b", "a/b/"):
        assert not needs_building(path), path
    assert not needs_building(str(shutil.copytree(model, tmp_path / "damaged.engine")))
    (model / "weights.bin").touch()
    assert not needs_building("model")


def test_what_would_make_an_engine_stale_gives_it_another_folder(model, monkeypatch):
    folders = [folder_for(model)]
    for name in ("nohup.out", ".DS_Store"):
        (model / name).write_text("a")
    assert folder_for("model") == folders[0]

    (model / "1_Pooling").mkdir()
    for text in ("1", "2"):
        (path := model / "1_Pooling" / "config.json").write_text(text)
        os.utime(path, (0, 0))
        folders.append(folder_for(model))
    monkeypatch.setattr(hub, "installed_versions", lambda: {"serrate": "99"})
    folders.append(folder_for(model))
    monkeypatch.setattr(hub, "_CPU", hub.Recipe(("fp32",), 1, 1))
    folders.append(folder_for(model))
    for gpu in ("NVIDIA L4", "NVIDIA H100"):
        monkeypatch.setattr(hub, "call_in_child", lambda function, gpu=gpu: gpu)
        folders.append(folder_for(model, None))
    assert len(set(folders)) == len(folders)


def test_a_hub_model_follows_its_revision_and_is_reused_offline(monkeypatch):
    def answer(commit):
        def model_info(name, timeout):
            if commit is None:
                raise ConnectionError("no route")
            return SimpleNamespace(sha=commit)

        monkeypatch.setattr(huggingface_hub, "model_info", model_info)

    answer(None)
    with pytest.raises(ServeError, match=r"'engiens/a' does not exist.*no route.*build-engine"):
        folder_for("engiens/a")
    for order, commit in enumerate(["b1", "a2"]):
        answer(commit)
        (built := folder_for("owner/name")).mkdir(parents=True)
        os.utime(built, (order, order))
    answer(None)
    assert folder_for("owner/name") == built
    with pytest.raises(ServeError, match="does not exist"):
        folder_for("other/name")
