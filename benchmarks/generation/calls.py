"""A whole `generate` call against transformers, a step beside its floor, and constrained beams."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row
from ..harness.measure import quantiles, seconds_of
from ..harness.spells import median_valid_run
from .seeded import Work, build_seeded

_CALLS = 5
# Kernels compile in the first call, and CUDA graphs are captured in the next.
_WARM_UPS = 3
_ITEM_TOKENS = 4


def _timed(call: Callable[[], Any], device: str) -> Row:
    def whole() -> None:
        call()
        if device == "cuda":
            torch.cuda.synchronize()

    def run() -> Row:
        return quantiles([seconds_of(whole) for _ in range(_CALLS)])

    return run() if device == "cpu" else median_valid_run(run, 1)


def _step_bytes(work: Work, batch: int) -> int:
    """What a step in the middle must read once: the decoder's matrices, and the cache."""
    model, (prompt, new) = work.model("meta"), work.sizes
    layers = model.get_decoder().named_modules()
    linears = {name: m.weight for name, m in layers if isinstance(m, torch.nn.Linear)}
    keys = {
        name: w for name, w in linears.items() if name.endswith((".k", ".v", "k_proj", "v_proj"))
    }
    cross = {name for name in keys if "EncDec" in name}
    own = new // 2 + (0 if cross else prompt)
    cache = sum(len(w) * (prompt if name in cross else own) for name, w in keys.items())
    weights = sum(w.numel() for name, w in linears.items() if name not in cross)
    return 2 * (weights + model.lm_head.weight.numel() + batch * cache)


def serrate(bench: Bench, work: Work) -> None:
    """A step is the difference between a call and one that stops after its first token."""
    path, new = build_seeded(bench, work, "calls"), work.sizes[1]
    with engine_builder.load_engine(path, kv_cache_size=2**33) as engine:
        (error,) = engine.config.check.errors.values()
        checked = {"error": error.engine, "allowed": error.allowed}
        for batch in work.batches:
            whole, first = (
                partial(engine.generate, work.prompts(batch).tolist(), params)
                for params in (engine_builder.SamplingParams(max_tokens=n) for n in (new, 1))
            )
            results = [result for _ in range(_WARM_UPS) for result in whole()]
            checked["agrees"] = all(len(each.outputs[0].token_ids) == new for each in results)
            with bench.alone():
                time, start = _timed(whole, bench.device), _timed(first, bench.device)["median_us"]
            step = round((time["median_us"] - start) / (new - 1), 1)
            parts = {"first_token_us": start, "step_us": step}
            parts["step_bytes"] = _step_bytes(work, batch)
            row = {"model": work.name, "workload": f"batch {batch}", "contender": "serrate"}
            bench.record(**row, **time, **parts, **checked)


def compiled(bench: Bench, work: Work, batch: int) -> None:
    """On a GPU, `generate` compiles its steps when the cache is static."""
    model, ids = work.model(bench.device).bfloat16(), work.prompts(batch).to(bench.device)
    options = {"max_new_tokens": work.sizes[1], "do_sample": False}
    options |= {"attention_mask": torch.ones_like(ids), "cache_implementation": "static"}
    call = partial(model.generate, ids, **options)
    for _ in range(_WARM_UPS):
        call()
    with bench.alone():
        row = {"model": work.name, "workload": f"batch {batch}", "contender": "transformers"}
        bench.record(**row, **_timed(call, bench.device))


def constrained_beams(bench: Bench, work: Work, width: int, codes: int, count: int) -> None:
    """Each token of an item is one of `codes`, from a range of its own, as semantic ids are."""
    numbers = np.random.default_rng(0).choice(codes**_ITEM_TOKENS, count, replace=False)
    places = np.arange(_ITEM_TOKENS)
    items = (numbers[:, None] // codes**places % codes + 3 + codes * places).tolist()
    (catalog := bench.folder / "catalog.json").write_text(json.dumps(items))
    path = build_seeded(bench, work, "beams", catalog=catalog, max_beam_width=width)
    with engine_builder.load_engine(path) as engine:
        params = engine_builder.SamplingParams(use_beam_search=True, n=width)
        call = partial(engine.generate, work.prompts(1).tolist(), params)
        *_, (result,) = (call() for _ in range(_WARM_UPS))
        valid = {tuple(output.token_ids) for output in result.outputs} & {*map(tuple, items)}
        row = {"model": work.name, "workload": "constrained beams", "contender": "serrate"}
        row |= {"beams": width, "items": count, "agrees": len(valid) == width}
        # The garbage collector would walk them during the timing.
        del items
        with bench.alone():
            bench.record(**row, **_timed(call, bench.device))
