from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.models.text import Encoder, example_inputs, tiny_model, tiny_onnx
from support.servers.serving import serving


@pytest.mark.gpu
def test_two_engines_share_a_gpu_while_they_capture_and_replay(tmp_path):
    from serrate.engine_builder import build_engine

    kinds = ("flan", "mpnet")
    limits = dict(max_batch_size=4, max_seq_len=128)
    engines = [build_engine(tiny_onnx(k), tmp_path / k, backend="torch", **limits) for k in kinds]
    encoders = {kind: Encoder(tiny_model(kind)) for kind in kinds}
    calls = [(kinds[i % 2], example_inputs(i % 3 + 1, 5 + i * 7 % 120)) for i in range(160)]

    def send(call):
        kind, inputs = call
        return server.run(kind, {name: value.numpy() for name, value in inputs.items()})

    with serving(*engines, "--device", "cuda") as server, ThreadPoolExecutor(8) as pool:
        answers = [outputs["last_hidden_state"] for outputs in pool.map(send, calls)]
    for (kind, inputs), answer in zip(calls, answers, strict=True):
        with torch.no_grad():
            expected = encoders[kind](**inputs).numpy()
        real = inputs["attention_mask"].bool().numpy()
        assert np.linalg.norm((answer - expected)[real]) < 1e-4 * np.linalg.norm(expected[real])
