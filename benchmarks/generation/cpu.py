"""Real flan-t5-small at batch 1 on the CPU, against transformers and, if installed, CTranslate2."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench
from ..harness.measure import quantiles, seconds_of
from .agreement import STORY

_MODEL, _SOURCE_TOKENS, _NEW_TOKENS = "google/flan-t5-small", (32, 512), 64
# Threads spin for a while after a run, which would slow the next contender.
_REST_SECONDS = 0.3

Generate = Callable[[list[int]], list[int]]


def _transformers() -> Generate:
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(_MODEL, dtype=torch.float32)
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    return lambda ids: model.generate(torch.tensor([ids]), **lengths)[0, 1:].tolist()


def _serrate(bench: Bench) -> Generate:
    path = engine_builder.build_engine(_MODEL, bench.folder / "generate-cpu", backend="onnxruntime")
    engine = engine_builder.load_engine(path)
    params = engine_builder.SamplingParams(min_tokens=_NEW_TOKENS, max_tokens=_NEW_TOKENS)
    return lambda ids: engine.generate(ids, params)[0].outputs[0].token_ids


def _ctranslate2(bench: Bench, tokenizer: Any) -> Generate:
    library = import_module("ctranslate2")
    path = library.converters.TransformersConverter(_MODEL).convert(str(bench.folder / "converted"))
    model = library.Translator(path, compute_type="float32", intra_threads=torch.get_num_threads())
    lengths = {"min_decoding_length": _NEW_TOKENS, "max_decoding_length": _NEW_TOKENS}

    def generate(ids: list[int]) -> list[int]:
        source = tokenizer.convert_ids_to_tokens(ids)
        (result,) = model.translate_batch([source], beam_size=1, **lengths)
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    return generate


def generate_on_cpu(bench: Bench, runs: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    contenders = {"transformers": _transformers(), "serrate": _serrate(bench)}
    if find_spec("ctranslate2"):
        contenders["ctranslate2"] = _ctranslate2(bench, tokenizer)
    for length in _SOURCE_TOKENS:
        text = "summarize: " + " ".join([STORY] * 4)
        ids = tokenizer(text, truncation=True, max_length=length)["input_ids"]
        # These runs are the warm-up too.
        tokens = {name: generate(ids) for name, generate in contenders.items()}
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
        with bench.alone():
            # The contenders take turns, so that other load on the machine affects them equally.
            for name, generate in [*contenders.items()] * runs:
                time.sleep(_REST_SECONDS)
                start, seconds = time.process_time(), seconds_of(partial(generate, ids))
                times[name].append((seconds, time.process_time() - start))
        for name, pairs in times.items():
            seconds, busy = zip(*pairs, strict=True)
            row = {"workload": f"{len(ids)} source tokens", "contender": name, **quantiles(seconds)}
            agrees = tokens[name] == tokens["transformers"]
            bench.record(**row, cpu_us=round(1e6 * median(busy)), agrees=agrees)
