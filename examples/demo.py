"""Export a stock T5, build it and serve it. Encode texts and stream a translation, and compare
both with Hugging Face's."""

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
PROMPT = "translate English to German: The weather is good today, and we are going to the park."
MAX_TOKENS = 40
TOLERANCE = 1e-4
WARM_UPS = 2
REPEATS = 7


class Encoder(torch.nn.Module):
    def __init__(self, model: transformers.T5ForConditionalGeneration) -> None:
        super().__init__()
        self.model = model.get_encoder()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Translator(torch.nn.Module):
    """The plain forward pass. The build derives the KV cache from it."""

    def __init__(self, model: transformers.T5ForConditionalGeneration) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, decoder_input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, decoder_input_ids=decoder_input_ids, use_cache=False).logits


def export(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], output: str, path: Path
) -> None:
    """An ordinary export: nothing in it knows of Serrate."""
    print(f"Exporting {path}", flush=True)
    lengths = {name: "decoder_length" if "decoder" in name else "length" for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=[output],
            dynamic_axes={name: {0: "batch", 1: length} for name, length in lengths.items()},
            dynamo=False,
        )


def command(name: str, *arguments: str) -> list[str]:
    print(f"\n$ {name} {' '.join(arguments)}", flush=True)
    # Beside this Python, so that its environment need not be activated.
    return [shutil.which(name, path=sysconfig.get_path("scripts")) or name, *arguments]


def build(source: Path, *flags: str) -> Path:
    if subprocess.run(command("build-engine", str(source), *flags)).returncode:
        sys.exit("build-engine failed")
    return source.with_suffix(".engine")


@contextmanager
def serving(*engines: Path) -> Iterator[list[str]]:
    """Run the server on a free port, and give the address at which each engine takes requests."""
    arguments, urls = command("serve-engine", *map(str, engines), "--port", "0"), []
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stdout or ():
                print(line, end="", flush=True)
                if line.startswith("Ready:"):
                    urls.append(line.split()[2])
                if len(urls) == len(engines):
                    yield urls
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


def translate(client: httpx.Client, url: str) -> str:
    """Print each piece of text as its server-sent event arrives."""
    print(f"\n{PROMPT}", flush=True)
    asked, text = {"prompt": PROMPT, "max_tokens": MAX_TOKENS, "stream": True}, ""
    with client.stream("POST", url, json=asked) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                piece = json.loads(line.removeprefix("data: "))["choices"][0]["text"]
                print(piece, end="", flush=True)
                text += piece
    print()
    return text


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
    encoder_file, translator_file = (
        options.folder / f"{n}.onnx" for n in ("encoder", "translator")
    )

    print(f"Loading {options.model}", flush=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(options.model, dtype=torch.float32)
    encoder = Encoder(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    export(encoder, inputs, "last_hidden_state", encoder_file)
    ids = batch["input_ids"][:2]
    example = {"input_ids": ids[:, :9], "decoder_input_ids": ids[:, :5]}
    export(Translator(model), example, "logits", translator_file)

    # Optional. The build runs the largest size once, and the default one is slow on a CPU.
    engines = [build(encoder_file, "--max-seq-len", "512", "--max-num-tokens", "2048")]
    engines.append(build(translator_file, "--task", "generate", "--tokenizer", options.model))

    # Compression only costs time on loopback, and no proxy should see this request.
    client = httpx.Client(headers={"Accept-Encoding": "identity"}, timeout=300, trust_env=False)
    with serving(*engines) as (infer_url, completions_url), client:
        answer, served_ms = timed(lambda: infer(client, infer_url, inputs))
        translation = translate(client, completions_url)

    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=MAX_TOKENS)
    is_same = translation == tokenizer.decode(tokens[0], skip_special_tokens=True)
    print(f"The translation {'equals' if is_same else 'differs from'} Hugging Face's.")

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
    if not (error <= TOLERANCE and is_same):
        sys.exit("the answers disagree")


if __name__ == "__main__":
    main()
