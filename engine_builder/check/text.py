"""Compares a written engine, from text to answer, with sentence-transformers.

The usual check starts at the ONNX file, so it cannot see a fault of the tokenizer or the export.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..batching.tokenizer import Row, TextTokenizer
from ..errors import CheckError
from ..format.config import EngineConfig
from ..format.markers import IDS, MASK, OUTPUTS, TYPES
from ..load import load_engine

_QUERY = "Which way is the station?"
_TEXTS = ("The station is North of here.", " Où est l'hôtel ? 駅はどこですか 🙂 ", "No")
# Two fp32 programs that add in different orders differ by up to about this.
_FP32_ERROR = 1e-4


def check_text(name: str, model: Any, folder: Path, config: EngineConfig, answers: bool) -> str:
    """Returns a line for the report. Without `answers`, only the tokens are compared."""
    tokenizer = TextTokenizer(folder, config)
    text = tokenizer.text
    model.max_seq_length = text.max_length
    query = _QUERY if text.task == "rerank" else None
    prompt_name = text.default_prompt or next((k for k, v in text.prompts.items() if v), None)
    prompt = text.prompts.get(prompt_name or "")
    texts = [*_TEXTS, "a b " * text.max_length]
    inputs = [each if query is None else (query, each) for each in texts]
    rows = tokenizer.rows(texts, query, prompt_name, truncate=True)
    for row, each in zip(rows, inputs, strict=True):
        _compare_tokens(name, row, model.preprocess([each], prompt=prompt))
    if not answers:
        return "text check: the tokens are those of sentence-transformers"
    # One at a time, so that the library's own padding plays no part.
    how = {"prompt": prompt, "batch_size": 1, "show_progress_bar": False}
    short = inputs[: len(_TEXTS)]
    if query is None:
        expected = model.encode(short, **how)
    else:
        expected = model.predict(short, activation_fn=torch.nn.Identity(), **how)[:, None]
    found, output = np.empty_like(expected), OUTPUTS[text.task]
    with load_engine(folder) as engine:
        for indices, arrays in tokenizer.runs(rows[: len(_TEXTS)]):
            found[indices] = engine.run(arrays)[output]
    # A logit may be near 0, where a relative error means nothing.
    scale = max(float(np.linalg.norm(expected)), 1e-30 if query is None else 1)
    error = float(np.linalg.norm(found - expected)) / scale
    allowed = max(_FP32_ERROR, 3 * config.check.errors[output].allowed)
    if not error <= allowed:
        raise CheckError(
            f"the engine differs from sentence-transformers on {name!r} by {error:.1e} but may "
            f"differ by {allowed:.1e}; try --precision fp32, or export the model to ONNX yourself"
        )
    return f"text check: {error:.1e} from sentence-transformers (allowed {allowed:.1e})"


def _compare_tokens(name: str, row: Row, features: dict[str, Any]) -> None:
    real = features[MASK][0].bool()
    types = np.zeros_like(row.ids) if row.types is None else row.types
    for key, ours in ((IDS, row.ids), (TYPES, types)):
        if key in features and not np.array_equal(theirs := features[key][0][real].numpy(), ours):
            raise CheckError(
                f"{name!r} prepares text in a way that its stored tokenizer does not, such as a "
                f"chat template: its {key} begin {theirs[:12].tolist()}, not "
                f"{np.asarray(ours)[:12].tolist()}; export the model to ONNX and build that file"
            )
