"""Writes a release's engines and saved models, each with inputs and independent answers.

Run it with the released code installed, on a machine that has TensorRT-RTX:

    PYTHONPATH=tests python -m release.write_fixtures tests/release/formats/COMMIT [NAME ...]

It never replaces a fixture, because only the release that wrote one can write it again.
"""

import copy
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from release.models import CONTROL_FLOW, EveryFamily, Ranker, keep_two_of_four
from support.models import sentence, text

from serrate.engine_builder import build_engine

# The largest request below fits these only if its padding is removed.
ENCODER_LIMITS = {"max_batch_size": 4, "max_seq_len": 16, "max_num_tokens": 40}
MASKS = [["111"], ["1111100", "0011111"], ["1" * 16, "1101" + "0" * 12, "0" * 15 + "1"]]
QUERY = "the quick fox?"
LOCAL_PATH = re.compile(rb"/(tmp|home|root|work|usr|opt|Users)/|site-packages")


def save_answers(target, requests, exact, own=None):
    """`own` is PyTorch at the engine's precision. Its error sets the test's tolerance."""
    arrays = {}
    for number, inputs in enumerate(requests):
        with torch.no_grad():
            expected, rounded = exact(inputs), (own or exact)(inputs)
        arrays |= {f"{number}/inputs/{name}": np.asarray(each) for name, each in inputs.items()}
        for name, values in expected.items():
            values = torch.as_tensor(values)
            gap = (torch.as_tensor(rounded[name]).double() - values).norm() / values.double().norm()
            stored = values.float() if values.is_floating_point() else values
            arrays[f"{number}/expected/{name}"] = stored.numpy()
            arrays[f"{number}/own_error/{name}"] = gap.numpy()
    np.savez_compressed(target.with_suffix(".npz"), **arrays)


def save_plain_answers(target, requests, model):
    wide = copy.deepcopy(model).double()
    save_answers(target, requests, lambda r: wide.plain(**r), lambda r: model.plain(**r))


def write_encoder(target, scratch, model, dtype, **options):
    def request(rows):
        mask = torch.tensor([list(map(int, row)) for row in rows])
        return {"input_ids": torch.randint(3, text.VOCABULARY, mask.shape), "attention_mask": mask}

    def hugging_face(dtype):
        encoder = text.Encoder(copy.deepcopy(model).to(dtype))
        # An engine gives zeros at masked positions.
        return lambda r: {"last_hidden_state": encoder(**r) * r["attention_mask"][..., None]}

    source = text.export(text.Encoder(model), scratch / "model.onnx")
    build_engine(source, target, **ENCODER_LIMITS | options)
    save_answers(target, map(request, MASKS), hugging_face(torch.float64), hugging_face(dtype))


def write_bf16(target, scratch):
    model = text.tiny_model("flan", num_layers=1)
    write_encoder(target, scratch, model, torch.bfloat16, backend="torch", precision="bf16")


def write_sparse(target, scratch):
    model = text.tiny_model("t5", num_layers=1, d_ff=64)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = keep_two_of_four(layer.weight.data)
    write_encoder(target, scratch, model, torch.float16, backend="torch", precision="fp16")


def write_tensorrt(target, scratch):
    model = text.tiny_model("t5", num_layers=1)
    # TensorRT-RTX 1.4 is wrong for this model at 40 tokens on an H100, so no release loads that.
    options = {"backend": "tensorrt", "precision": "fp16", "max_num_tokens": 32}
    write_encoder(target, scratch, model, torch.float16, **options)


def write_jagged(target, scratch):
    def request(past, offered):
        return {
            "history": torch.randint(20, (sum(past),)),
            "history_offsets": torch.tensor([0, *past]).cumsum(0),
            "candidates": torch.randint(20, (sum(offered),)),
            "candidate_lengths": torch.tensor(offered),
        }

    model = Ranker().eval()
    requests = [request([3, 1], [2, 4]), request([11], [1]), request([0, 5, 2], [3, 0, 2])]
    axes = zip(requests[0], ("history_rows", "offsets", "candidate_rows", "users"), strict=True)
    source = text.export(
        model,
        scratch / "model.onnx",
        inputs=requests[0],
        output_names=["scores", "attended"],
        dynamic_axes={name: {0: axis} for name, axis in axes},
    )
    build_engine(source, target, backend="torch", max_batch_size=8, max_num_tokens=48)
    save_plain_answers(target, requests, model)


def write_control_flow(target, scratch):
    model = onnx.parser.parse_model(CONTROL_FLOW)
    weight = onnx.numpy_helper.from_array(torch.randn(4, 4).numpy() / 2, "weight")
    model.graph.initializer.append(weight)
    onnx.save(model, source := scratch / "model.onnx")
    build_engine(source, target, backend="torch", max_batch_size=8)
    # The sign picks the branch, and the number of rows is the number of turns.
    requests = [{"x": sign * torch.rand(rows, 4).numpy()} for sign, rows in ((1, 2), (-1, 5))]
    session = onnxruntime.InferenceSession(source)
    save_answers(target, requests, lambda r: {"y": session.run(["y"], r)[0]})


def save_text_answers(target, answers):
    document = json.dumps(answers, ensure_ascii=False, indent=1)
    target.with_suffix(".json").write_text(document + "\n", encoding="utf-8")


def write_embedder(target, scratch):
    from sentence_transformers import SentenceTransformer

    source = sentence.save_t5_embedder(scratch)
    build_engine(source, target, backend="torch", max_batch_size=4)
    model = SentenceTransformer(str(source), device="cpu", local_files_only=True)
    texts = [*sentence.TEXTS, "the quick brown fox " * 9]
    requests = [{"input": texts, "truncate": True}, {"input": texts[:3], "prompt_name": "query"}]
    answers = [model.encode(r["input"], prompt_name=r.get("prompt_name")) for r in requests]
    pairs = zip(requests, answers, strict=True)
    save_text_answers(target, [{"request": r, "expected": a.tolist()} for r, a in pairs])


def write_reranker(target, scratch):
    from sentence_transformers import CrossEncoder

    source = sentence.save_bert(scratch / "reranker", labels=1)
    build_engine(source, target, backend="onnxruntime", max_batch_size=4)
    model = CrossEncoder(str(source), device="cpu", local_files_only=True)
    request = {"query": QUERY, "documents": sentence.TEXTS, "truncate": True}
    scores = model.predict([(QUERY, document) for document in sentence.TEXTS])
    save_text_answers(target, [{"request": request, "expected": scores.tolist()}])


def write_ops(target, scratch):
    """The saved module and the ONNX file lose their source locations, which name this machine."""
    model = EveryFamily().eval()
    requests = [
        {"values": torch.randn(sum(lengths), 8), "lengths": torch.tensor(lengths)}
        for lengths in ([2, 0, 5], [7, 4])
    ]
    torch.jit.save(torch.jit.script(model), saved := scratch / "ops.pt")
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(target.with_suffix(".pt"), "x") as new:
        for member in old.infolist():
            if not member.filename.endswith(".debug_pkl"):
                new.writestr(member.filename, old.read(member), member.compress_type)
    source = text.export(
        model,
        scratch / "ops.onnx",
        dynamo=True,
        inputs=requests[0],
        output_names=list(model.plain(**requests[0])),
        dynamic_shapes=({0: "rows"}, {0: "sequences"}),
    )
    exported = onnx.load(source)
    for node in exported.graph.node:
        node.ClearField("metadata_props")
    onnx.save(exported, target.with_suffix(".onnx"))
    save_plain_answers(target, requests, model)


WRITERS = {
    "bf16": write_bf16,
    "control_flow": write_control_flow,
    "embedder": write_embedder,
    "jagged": write_jagged,
    "ops": write_ops,
    "reranker": write_reranker,
    "sparse": write_sparse,
    "tensorrt": write_tensorrt,
}


def contents(path):
    yield path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())


def main(folder, *names):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or WRITERS:
        if any(folder.glob(f"{name}*")):
            sys.exit(f"{str(folder)!r} already has the fixture {name!r}; give a new folder")
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            WRITERS[name](folder / name, Path(scratch))
    for path in filter(Path.is_file, folder.rglob("*")):
        for found in filter(None, map(LOCAL_PATH.search, contents(path))):
            sys.exit(f"{str(path)!r} holds a local path ({found[0].decode()}); do not commit it")


if __name__ == "__main__":
    main(*sys.argv[1:])
