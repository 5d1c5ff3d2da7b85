"""Compares a written engine, from text to answer, with the library that defines the model.

The usual check starts at the ONNX file, so it cannot see a fault of the tokenizer or the export.
"""

from itertools import product, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..batching.tokenizer import Row, TextTokenizer
from ..errors import BuildError, CheckError, InputError
from ..format.config import EngineConfig
from ..format.markers import IDS, MASK, TYPES
from ..format.tasks import TASKS
from ..load import load_engine
from .reference import CEILING

if TYPE_CHECKING:
    from ..sources.text.model import TextModel

_QUERY = "Which way is the station?"
_TEXTS = ("The station is North of here.", " Où est l'hôtel ? 駅はどこですか 🙂 ", "No")
# Two fp32 programs that add in different orders differ by up to about this.
_FP32_ERROR = 1e-4


def check_text(model: "TextModel", folder: Path, config: EngineConfig, answers: bool) -> str:
    """Returns a line for the report. Without `answers`, only the tokens are compared."""
    tokenizer, name = TextTokenizer(folder, config), model.origin.name
    text, task = tokenizer.text, TASKS[model.config.task]
    query = _QUERY if text.task == "rerank" else None
    prompt = text.default_prompt or next((k for k, v in text.prompts.items() if v), "")
    query, texts = _that_fit(tokenizer, prompt) if text.templates else (query, list(_TEXTS))
    # No library cuts the text of --template.
    long = ["a b " * text.max_length] * (model.origin.options.template is None)
    # Each prompt has a template of its own, and a classifier may get pairs.
    prompts = sorted({prompt, *filter(None, text.templates)})
    queries = [None, _QUERY] if text.task == "classify" else [query]
    for each, first, named in product([*texts, *long], queries, prompts):
        (row,) = tokenizer.rows([each], first, named or None, truncate=True)
        _compare_tokens(model, row, each, first, named)
    for each in texts:
        if difference := model.misreading(tokenizer, each):
            raise CheckError(
                f"{name!r} has other results in {model.library} than it would have here: "
                f"{difference}; export the model to ONNX, and serve its tensors"
            )
    if not answers:
        return f"text check: the tokens are those of {model.library}"
    # One at a time, so that the library's own padding plays no part.
    expected = np.concatenate([model.answer(each, query, prompt).ravel() for each in texts])
    rows, by_index = tokenizer.rows(texts, query, prompt or None, truncate=True), {}
    with load_engine(folder) as engine:
        for indices, arrays in tokenizer.runs(rows):
            for index, output in zip(indices, engine.run(arrays)[task.output], strict=True):
                by_index[index] = output[: len(rows[index].ids)] if task.per_token else output
    found = np.concatenate([np.ravel(by_index[index]) for index in range(len(rows))])
    # A logit may be near 0, where a relative error means nothing.
    scale = max(float(np.linalg.norm(expected)), 1e-30 if "embed" in text.task else 1)
    error = float(np.linalg.norm(found - expected)) / scale
    allowed = max(_FP32_ERROR, 3 * min(config.check.errors[task.output].allowed, CEILING))
    if not error <= allowed:
        wider = "--precision fp32" if config.quantization == "none" else "--quantization none"
        raise CheckError(
            f"the engine differs from {model.library} on {name!r} by {error:.1e} but may "
            f"differ by {allowed:.1e}; try {wider}, or export the model to ONNX yourself"
        )
    return f"text check: {error:.1e} from {model.library} (allowed {allowed:.1e})"


def _that_fit(tokenizer: TextTokenizer, prompt: str) -> tuple[str, list[str]]:
    """The query and the texts, or their beginnings if the template leaves too little room."""
    for most in (None, 8, 1):
        query, texts = _QUERY[:most], [text[:most] for text in _TEXTS]
        try:
            tokenizer.rows(texts, query, prompt or None)
        except InputError:
            continue
        return query, texts
    raise BuildError(
        f"the template leaves no room for a query and a document in {tokenizer.text.max_length} "
        "tokens; give a larger --max-seq-len, or a shorter --template"
    )


def _compare_tokens(
    model: "TextModel", row: Row, text: str, query: str | None, prompt: str
) -> None:
    features = model.tokens(text, query, prompt)
    real = features[MASK][0].bool()
    types = np.zeros_like(row.ids) if row.types is None else row.types
    for key, ours in ((IDS, row.ids), (TYPES, types)):
        if key in features and not np.array_equal(theirs := features[key][0][real].numpy(), ours):
            pairs = enumerate(zip_longest(theirs, ours))
            at = next(index for index, (one, other) in pairs if one != other)
            raise CheckError(
                f"{model.origin.name!r} prepares text in a way that its stored tokenizer does not, "
                f"such as a chat template that changes a text: from token {at} its {key} are "
                f"{theirs[at : at + 8].tolist()}, not {ours[at : at + 8].tolist()}; for a reranker "
                "give --template, or export the model to ONNX and build that file"
            )
