from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.graphs.small import hugging_face, padded_batch, unmasked_error, write_model
from support.models.text import VOCABULARY, tiny_model, tiny_onnx

from serrate.engine_builder import InputError, build_engine, load_engine

BACKENDS = ["onnxruntime", "torch"]
OUTPUT = "last_hidden_state"


@pytest.fixture(scope="module", params=BACKENDS)
def engine(request, tmp_path_factory):
    target = tmp_path_factory.mktemp("run") / "e"
    limits = {"max_batch_size": 8, "max_num_tokens": 600}
    return load_engine(build_engine(tiny_onnx("mpnet"), target, backend=request.param, **limits))


@pytest.fixture(scope="module")
def model():
    return tiny_model("mpnet")


def test_arrays_give_arrays_and_tensors_give_tensors(engine, model):
    batch = padded_batch([40, 11, 23, 1])
    expected = hugging_face(model, batch)
    array = engine.run(batch)[OUTPUT]
    tensor = engine.run({name: torch.from_numpy(value) for name, value in batch.items()})[OUTPUT]
    assert isinstance(array, np.ndarray)
    assert tensor.device.type == "cpu"
    assert max(unmasked_error(found, expected, batch) for found in (array, tensor)) < 1e-5
    assert not array[batch["attention_mask"] == 0].any()


def test_a_caller_hears_of_a_launch_but_not_of_a_refusal(engine):
    batch, heard = padded_batch([9, 5]), []
    with pytest.raises(InputError):
        engine.run({"input_ids": batch["input_ids"]}, launched=lambda: heard.append(True))
    assert not heard
    found = engine.run(batch, launched=lambda: heard.append(True))[OUTPUT]
    assert heard and np.array_equal(found, engine.run(batch)[OUTPUT])


def test_views_and_read_only_arrays(engine):
    batch = padded_batch([9, 5])
    awkward = {name: np.asfortranarray(value[::-1])[::-1] for name, value in batch.items()}
    awkward["input_ids"].flags.writeable = False
    np.testing.assert_array_equal(engine.run(awkward)[OUTPUT], engine.run(batch)[OUTPUT])


def test_the_callers_torch_modes_change_nothing(engine):
    batch = padded_batch([9, 5])
    expected = engine.run(batch)[OUTPUT]
    with torch.inference_mode(), torch.autocast(engine.device.type, torch.bfloat16):
        np.testing.assert_array_equal(engine.run(batch)[OUTPUT], expected)


def test_padding_is_not_counted_against_the_token_limit(engine, model):
    batch = padded_batch([500, 20, 30, 50])
    assert unmasked_error(engine.run(batch)[OUTPUT], hugging_face(model, batch), batch) < 1e-5
    with pytest.raises(InputError, match=r"601 tokens.*at most 600"):
        engine.run(padded_batch([500, 101]))


def test_a_batch_of_empty_rows(engine):
    assert not engine.run(padded_batch([0, 0], width=200))[OUTPUT].any()


def changed(name, value):
    batch = padded_batch([6, 4])
    batch[name][1, 3] = value
    return batch


GOOD = padded_batch([6, 4])
BAD_INPUTS = {
    "'ids' is not an input; the inputs are 'input_ids'": {"ids": GOOD["input_ids"]},
    "'attention_mask' is missing": {"input_ids": GOOD["input_ids"]},
    "must be a dict": [GOOD["input_ids"]],
    "'input_ids' is a list": GOOD | {"input_ids": [[1]]},
    "'input_ids' is float32 but must be int64": GOOD | {"input_ids": torch.ones(2, 6)},
    "'input_ids' is >i8": GOOD | {"input_ids": GOOD["input_ids"].astype(">i8")},
    r"\[6\] but must be \[batch, length\]": GOOD | {"input_ids": GOOD["input_ids"][0]},
    "length is 5, but it is 6 in 'input_ids'": GOOD | {"attention_mask": np.ones((2, 5), np.int64)},
    "batch is 9, but this engine takes 1 to 8": padded_batch([2] * 9),
    "length is 0": padded_batch([0]),
    "length is 513.*1 to 512.*position table": padded_batch([513]),
    r"-1 at \[1, 3\] in 'input_ids'.*0 to 95": changed("input_ids", -1),
    r"96 at \[1, 3\] in 'input_ids'": changed("input_ids", VOCABULARY),
    r"2 at \[1, 3\] in 'attention_mask'": changed("attention_mask", 2),
}


@pytest.mark.parametrize(("message", "inputs"), BAD_INPUTS.items(), ids=range(len(BAD_INPUTS)))
def test_bad_inputs_are_named_and_harmless(engine, message, inputs):
    before = engine.run(GOOD)[OUTPUT]
    for call in (engine.run, engine.validate):
        with pytest.raises(InputError, match=message):
            call(inputs)
    np.testing.assert_array_equal(engine.run(GOOD)[OUTPUT], before)


def test_threads_get_their_own_answers(engine):
    batches = [padded_batch([5 + 3 * seed, 4], seed=seed) for seed in range(16)]
    alone = [engine.run(batch)[OUTPUT] for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for found, expected in zip(pool.map(engine.run, batches), alone, strict=True):
            np.testing.assert_allclose(found[OUTPUT], expected, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_share_memory_with_nothing(tmp_path, backend):
    body = """g (float[n, 2] x) => (float[n, 2] same, float[n, 2] a, float[n, 2] b, float[2] fixed)
        { same = Identity(x)  a = Neg(x)  b = Identity(a)
          fixed = Constant<value = float[2] {1, 2}>() }"""
    engine = load_engine(build_engine(write_model(tmp_path, body), backend=backend))
    x = torch.ones(3, 2, device=engine.device)
    for _ in range(4):
        outputs = engine.run({"x": x})
        assert [float(output.add_(10).sum()) for output in outputs.values()] == [66, 54, 54, 23]
    assert (x == 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_that_the_model_computes_is_checked(tmp_path, backend):
    body = """g (int64[n] x) => (float[n] y) {
        table = Constant<value = float[8] {0, 1, 2, 3, 4, 5, 6, 7}>()
        twice = Add(x, x)  y = Gather(table, twice) }"""
    engine = load_engine(build_engine(write_model(tmp_path, body), backend=backend))
    assert engine.run({"x": np.array([3])})["y"] == 6
    with pytest.raises(InputError, match="Gather"):
        engine.run({"x": np.array([4])})


@pytest.mark.parametrize(("scale", "checked"), [(1, False), (2, True)])
def test_a_count_of_tokens_is_checked_only_if_it_can_pass_its_table(tmp_path, scale, checked):
    body = f"""g (bool[n, length] x) => (float[n, length] y) {{
        table = Constant<value = float[9] {{0, 1, 2, 3, 4, 5, 6, 7, 8}}>()
        axis = Constant<value = int64 {{1}}>()  scale = Constant<value = int64 {{{scale - 1}}}>()
        real = Cast<to = 7>(x)  count = CumSum(real, axis)
        skipped = Not(x)  holes = Cast<to = 7>(skipped)  gaps = CumSum(holes, axis)
        more = Mul(gaps, scale)  twice = Add(more, more)
        place = Add(count, twice)  y = Gather(table, place) }}"""
    engine = load_engine(build_engine(write_model(tmp_path, body), max_seq_len=8, no_check=True))
    assert bool(engine.config.value_rules) == checked
    assert engine.run({"x": np.ones((1, 8), bool)})["y"].tolist() == [[*range(1, 9)]]
    if checked:
        with pytest.raises(InputError, match="Gather"):
            engine.run({"x": np.zeros((1, 8), bool)})


@pytest.mark.parametrize(
    ("kind", "steps", "bad"),
    [
        ("float", "held = Clip(x, low, high)  place = Cast<to = 7>(held)", np.float32("nan")),
        ("int32", "a = Max(x, low)  b = Add(a, high)  place = Min(b, high)", np.int32(2**31 - 2)),
        (
            "int64",
            "a = Max(x, low)  b = Cast<to = 6>(a)  c = Cast<to = 7>(b)  place = Min(c, high)",
            np.int64(2**31),
        ),
    ],
    ids=["NaN", "overflow", "narrowing"],
)
def test_an_index_that_can_slip_through_its_clamp_is_checked(tmp_path, kind, steps, bad):
    body = f"""g ({kind}[n] x) => (float[n] y) {{
        table = Constant<value = float[3] {{5, 6, 7}}>()
        low = Constant<value = {kind} {{0}}>()  high = Constant<value = {kind} {{2}}>()
        {steps}  y = Gather(table, place) }}"""
    engine = load_engine(build_engine(write_model(tmp_path, body), backend="torch", no_check=True))
    assert engine.run({"x": np.array([9], bad.dtype)})["y"].tolist() == [7]
    with pytest.raises(InputError, match="Gather"):
        engine.run({"x": np.array([bad])})


def test_inputs_that_need_gradients_and_autocast_change_nothing(tmp_path):
    body = "g (float[n, 8] x) => (float[n, n] y) { t = Transpose(x)  y = MatMul(x, t) }"
    engine = load_engine(build_engine(write_model(tmp_path, body), backend="torch"))
    x = torch.randn(3, 8, requires_grad=True)
    plain = engine.run({"x": x})["y"]
    with torch.autocast(engine.device.type, torch.bfloat16):
        assert torch.equal(engine.run({"x": x})["y"], plain)
    assert not plain.requires_grad
    torch.testing.assert_close(plain, x @ x.T)
