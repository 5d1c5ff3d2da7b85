"""Whether a pretrained model's tokens in fp32 are transformers', alone and among other requests."""

from typing import Any

import torch

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench

PRETRAINED = ("google/flan-t5-small", "facebook/bart-large-cnn", "distilbert/distilgpt2")
STORY = (
    "The ferry to the island stopped running in November, after a storm tore away half of the "
    "pier. For six weeks the four hundred people who live there depended on a fishing boat for "
    "their post, their medicine and their bread. The council first said that a repair would take "
    "two years. Then a retired engineer, who had helped to build the pier as a young man, showed "
    "that its old foundations were sound. Volunteers laid a new deck on them in nineteen days, "
    "with timber that a sawmill on the mainland gave for nothing. The ferry came back on Monday, "
    "and the school closed so that the children could watch it arrive."
)
# Each text, with the least and the most new tokens. The first goes past T5's max_distance of 128.
_REQUESTS = (
    (f"summarize: {STORY}", 140, 140),
    ("translate English to German: The keeper climbed the stairs every night.", None, 64),
    ("Once upon a time", None, 20),
)


def agreement(bench: Bench, name: str) -> None:
    """The model's own generation_config.json holds on both sides."""
    import transformers as hf

    options = {"backend": "onnxruntime", "precision": "fp32", "max_beam_width": 4}
    path = engine_builder.build_engine(name, bench.folder / name.replace("/", "-"), **options)
    has_encoder = hf.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = hf.AutoModelForSeq2SeqLM if has_encoder else hf.AutoModelForCausalLM
    model: Any = auto.from_pretrained(name, dtype=torch.float32)
    tokenizer, texts, params, expected = hf.AutoTokenizer.from_pretrained(name), [], [], []
    for text, least, most in _REQUESTS:
        inputs = tokenizer(text, return_tensors="pt")
        start = 1 if has_encoder else inputs["input_ids"].shape[1]
        for beams in (1, 4):
            lengths = {"max_new_tokens": most} | ({"min_new_tokens": least} if least else {})
            expected.append(
                model.generate(**inputs, **lengths, num_beams=beams)[0, start:].tolist()
            )
            search = {"use_beam_search": beams > 1, "best_of": beams}
            params.append(
                engine_builder.SamplingParams(min_tokens=least, max_tokens=most, **search)
            )
            texts.append(text)
    with engine_builder.load_engine(path) as engine:
        alone = [engine.generate(*request)[0] for request in zip(texts, params, strict=True)]
        together = engine.generate(texts, params)
    for workload, results in (("alone", alone), ("together", together)):
        found = [result.outputs[0].token_ids for result in results]
        equal = sum(map(list.__eq__, found, expected))
        row = {"requests": len(found), "equal": equal, "longest": max(map(len, expected))}
        bench.record(model=name, workload=workload, **row, agrees=equal == len(found))
