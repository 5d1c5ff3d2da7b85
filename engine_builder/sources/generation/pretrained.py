"""Loads a model that generates with transformers, and exports its plain forward pass."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from ...errors import BuildError
from ...format.markers import DECODER_IDS, IDS, INPUT_LEN, LOGITS, MASK, SEQ_LEN
from ..text.export import Named, export_named
from ..text.origin import MODEL_OPTIONS, Origin
from ..text.quiet import libraries_quiet
from .files import GenerationFiles

_SAMPLE = "Hello, wörld! It's 42.\n"

logger = logging.getLogger("serrate")


def export_forward(origin: Origin, path: Path) -> None:
    with libraries_quiet():
        has_encoder = origin.pretrained(transformers.AutoConfig).is_encoder_decoder
        auto = "AutoModelForSeq2SeqLM" if has_encoder else "AutoModelForCausalLM"
        model = origin.pretrained(getattr(transformers, auto), **MODEL_OPTIONS)
        # No size may be 1 or equal another, which the exporter would take for a rule.
        sizes = {IDS: (7, INPUT_LEN), MASK: (7, INPUT_LEN)}
        sizes |= {DECODER_IDS: (5, SEQ_LEN)} if has_encoder else {}
        example = {name: torch.ones(2, n, dtype=torch.int64) for name, (n, _) in sizes.items()}
        example[MASK][1, -1] = 0
        module = Named(model, lambda given: model(**given, use_cache=False).logits, [*example])
        logger.info("exporting it to ONNX")
        lengths = [length for _, length in sizes.values()]
        export_named(origin.name, model, module, example, lengths, LOGITS, path)


def with_tokenizer(files: GenerationFiles, origin: Origin, needed: bool) -> GenerationFiles:
    """Unless it is `needed`, a tokenizer that cannot be stored leaves an engine for token ids."""
    files = replace(files, notes=[f"generation: {origin.warning}"] if origin.warning else [])
    try:
        with libraries_quiet():
            tokenizer = origin.tokenizer()
        stored, read = tokenizer.backend_tokenizer, tokenizer(_SAMPLE)[IDS]
        if stored.encode(_SAMPLE).ids != read:
            raise BuildError(f"the tokenizer of {origin.name!r} does more than its stored form")
    except BuildError as error:
        if needed:
            raise
        note = f"the engine takes only token ids, because {str(error).partition(';')[0]}"
        logger.warning("%s", note)
        return replace(files, notes=[*files.notes, f"generation: warning: {note}"])
    template = tokenizer.chat_template
    special = tokenizer.special_tokens_map
    return replace(
        files,
        stated_len=int(min(tokenizer.model_max_length, files.stated_len or 2**31)),
        tokenizer=stored.to_str(),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: text for name, text in special.items() if isinstance(text, str)},
    )
