"""Export a stock T5 encoder, build it, serve it, and compare its answer with Hugging Face's."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import torch
import transformers

TEXTS = [
    "Serrate never computes on padding.",
    "translate English to German: The house is wonderful.",
    "summarize: " + "A batch is padded to its longest text, and most texts are far shorter. " * 10,
    "Hello!",
]
TOLERANCE = 1e-4
WARM_UPS = 2
REPEATS = 7


class Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.T5EncoderModel.from_pretrained(name, dtype=torch.float32)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export(encoder: Encoder, inputs: dict[str, torch.Tensor], path: Path) -> None:
    """An ordinary export: nothing in it knows of Serrate."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            encoder,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["last_hidden_state"],
            dynamic_axes={name: {0: "batch", 1: "length"} for name in inputs},
            dynamo=False,
        )


def command(name: str, *arguments: str) -> list[str]:
    print(f"\n$ {name} {' '.join(arguments)}", flush=True)
    # Beside this Python, so that its environment need not be activated.
    return [shutil.which(name, path=sysconfig.get_path("scripts")) or name, *arguments]


@contextmanager
def serving(engine: Path) -> Iterator[str]:
    """Run the server on a free port, and give the address that it takes requests at."""
    arguments = command("serve-engine", str(engine), "--port", "0")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stdout or ():
                print(line, end="", flush=True)
                if line.startswith("Ready:"):
                    yield line.split()[2]
                    return
            sys.exit("serve-engine stopped before it was ready")
        finally:
            server.terminate()


def infer(client: httpx.Client, url: str, inputs: dict[str, torch.Tensor]) -> np.ndarray:
    """Send the inputs as JSON, and take the much larger output as binary."""
    tensors = [
        {"name": name, "datatype": "INT64", "shape": tensor.shape, "data": tensor.tolist()}
        for name, tensor in inputs.items()
    ]
    reply = client.post(url, json={"inputs": tensors, "parameters": {"binary_data_output": True}})
    if reply.status_code != 200:
        sys.exit(f"the server answered {reply.status_code}: {reply.text}")
    split = int(reply.headers["Inference-Header-Content-Length"])
    shape = json.loads(reply.content[:split])["outputs"][0]["shape"]
    return np.frombuffer(reply.content[split:], np.float32).reshape(shape)


def timed(call: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    """The result, and the median milliseconds after a warm-up."""
    # On a GPU the first calls compile kernels and capture a CUDA graph.
    results, seconds = [], []
    for _ in range(WARM_UPS + REPEATS):
        start = time.perf_counter()
        results.append(call())
        seconds.append(time.perf_counter() - start)
    return results[-1], 1000 * statistics.median(seconds[WARM_UPS:])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small", help="a T5's hub name or folder")
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="where files go")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    source = options.folder / "encoder.onnx"

    print(f"Exporting the encoder of {options.model} to {source}", flush=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    encoder = Encoder(options.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    export(encoder, inputs, source)

    # Optional. The build runs the largest size once, and the default one is slow on a CPU.
    limits = ["--max-seq-len", "512", "--max-num-tokens", "2048"]
    if subprocess.run(command("build-engine", str(source), *limits)).returncode:
        sys.exit("build-engine failed")

    # Compression only costs time on loopback, and no proxy should see this request.
    client = httpx.Client(headers={"Accept-Encoding": "identity"}, timeout=300, trust_env=False)
    with serving(source.with_suffix(".engine")) as url, client:
        answer, served_ms = timed(lambda: infer(client, url, inputs))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    encoder.to(device)
    on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
    expected, eager_ms = timed(lambda: encoder(**on_device).cpu().numpy())

    real = inputs["attention_mask"].bool().numpy()
    error = np.linalg.norm((answer - expected)[real]) / np.linalg.norm(expected[real])
    print(f"\nSent {len(TEXTS)} texts of {real.sum(1).tolist()} tokens; got {list(answer.shape)}")
    print(f"Relative error against Hugging Face: {error:.1e} (allowed: {TOLERANCE:.0e})")
    print(f"Serrate, through HTTP: {served_ms:.1f} ms (median of {REPEATS})")
    print(f"Hugging Face, in this process on {device}: {eager_ms:.1f} ms")
    if not error <= TOLERANCE:
        sys.exit("the answers disagree")


if __name__ == "__main__":
    main()
