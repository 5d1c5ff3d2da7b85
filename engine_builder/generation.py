"""The stages of a build that differ for an engine that generates, up to its written graph."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from .check.generation import generation_answers
from .compiling import Draft
from .errors import BuildError
from .format import folder
from .format.cases import write_cases
from .format.catalog import Catalog, read_catalog
from .format.config import EngineConfig, Limits, Range, TensorInfo
from .format.dtypes import PRECISIONS
from .format.generation import GenerationConfig
from .format.generation_defaults import read_generation_defaults, unhonoured_settings
from .format.markers import DECODER_IDS, IDS, INPUT_LEN, LOGITS, SEQ_LEN
from .graph.files import write_graph
from .graph.ir import Graph
from .graph.plugin_nodes import op_of
from .options import BuildOptions
from .passes.generation.cache import add_cache
from .passes.generation.decoder import Decoder, derive_decoder
from .passes.precision import lower_precision
from .quantization.layers import store_layers
from .quantization.stage import quantize
from .quantization.verify import verify_halves
from .sources.generation.files import START_TOKENS, GenerationFiles

DEFAULT_SEQUENCES = 256
# Tokens of prompts in one step. Either takes about as long as ten steps of decoding.
DEFAULT_STEP_TOKENS = {"cuda": 8192, "cpu": 512}

logger = logging.getLogger("serrate")


def write_generator(
    source: Graph,
    files: GenerationFiles,
    options: BuildOptions,
    precision: str,
    device: torch.device,
    staging: Path,
) -> Draft:
    """`device` is where the engine is expected to run."""
    logger.info("deriving the cache from the graph")
    decoder = derive_decoder(source, options.max_input_len, options.max_seq_len, files.stated_len)
    config, catalog = _configure(decoder, files, options, device), None
    if options.catalog is not None:
        ends = config.defaults.eos_token_id
        catalog = read_catalog(Path(options.catalog), config.vocab_size, ends)
        _refuse_long_items(catalog, config)
        catalog.save(staging)
    if files.tokenizer is not None:
        (staging / folder.TOKENIZER).write_text(files.tokenizer, encoding="utf-8")
    answers = generation_answers(source, config, decoder.reach, precision, device, options)
    quantized = quantize(
        decoder.graph,
        answers,
        options,
        lambda _: config.max_num_tokens,
        precision,
        device,
        decoder.repeats,
    )
    answers = quantized.answers
    scaled = lower_precision(decoder.graph, PRECISIONS[precision], answers.peaks)
    add_cache(decoder)
    store_layers(decoder.graph, quantized.layers)
    write_graph(decoder.graph, staging / folder.GRAPH, folder.WEIGHTS)
    lengths = {IDS: INPUT_LEN, DECODER_IDS: SEQ_LEN} if config.has_encoder else {IDS: SEQ_LEN}
    most = {INPUT_LEN: config.max_input_len, SEQ_LEN: config.max_seq_len}
    whole = EngineConfig(
        backend=options.backend,
        precision=precision,
        inputs=[TensorInfo(name, "int64", [1, length]) for name, length in lengths.items()],
        outputs=[TensorInfo(LOGITS, decoder.graph.outputs[0].dtype.name, [1, config.vocab_size])],
        plugins=dict(Counter(node.op for node in decoder.graph.nodes if op_of(node))),
        limits=Limits({name: Range(1, most[name], most[name]) for name in lengths.values()}),
        check=answers.record,
        notes=[
            *decoder.notes,
            *scaled,
            *answers.notes,
            *files.notes,
            *_notes(config, files, catalog),
        ],
        workspace_bytes=options.workspace_bytes,
        versions=folder.installed_versions(),
        generation=config,
        quantization=quantized.kind,
    )
    whole.notes += verify_halves(staging, whole, quantized.unrounded, device)
    if answers.cases:
        write_cases(answers.cases, whole, staging / folder.CASES)
    return Draft(staging, whole, answers.cases, None, None)


def _configure(
    decoder: Decoder, files: GenerationFiles, options: BuildOptions, device: torch.device
) -> GenerationConfig:
    defaults = read_generation_defaults(files.settings, decoder.vocab_size)
    width = options.max_beam_width or min(defaults.num_beams, options.max_batch_size or 2**31)
    sequences = options.max_batch_size or max(DEFAULT_SEQUENCES, width)
    if width > sequences:
        raise BuildError(
            f"--max-beam-width is {width} but --max-batch-size is {sequences}, and each beam is "
            "one sequence of the batch; raise it"
        )
    longest_prompt = decoder.max_source_len or decoder.max_seq_len - 1
    if decoder.max_seq_len < 2 or (options.max_input_len or 0) > longest_prompt:
        raise BuildError(
            f"a sequence may have {decoder.max_seq_len} tokens, which leaves no room for a new one "
            f"after a prompt of {options.max_input_len or 1}; raise --max-seq-len, or lower "
            "--max-input-len"
        )
    return GenerationConfig(
        vocab_size=decoder.vocab_size,
        max_input_len=options.max_input_len or longest_prompt,
        max_seq_len=decoder.max_seq_len,
        max_batch_size=sequences,
        max_num_tokens=options.max_num_tokens or DEFAULT_STEP_TOKENS[device.type],
        max_beam_width=width,
        source_vocab_size=decoder.source_vocab_size,
        decoder_start_token_id=_start_token(files, decoder) if decoder.max_source_len else None,
        defaults=defaults,
        has_tokenizer=files.tokenizer is not None,
        has_catalog=options.catalog is not None,
        chat_template=files.chat_template,
        special_tokens=dict(files.special_tokens),
    )


def _start_token(files: GenerationFiles, decoder: Decoder) -> int | None:
    """As in transformers, the token that begins a text stands in for it."""
    given = (files.settings.get(name) for name in START_TOKENS)
    token = next((token for token in given if token is not None), None)
    if token is not None and token not in range(decoder.vocab_size):
        raise BuildError(
            f"generation_config.json starts the decoder from {token!r:.60} but the model's tokens "
            f"are 0 to {decoder.vocab_size - 1}; correct the file"
        )
    return None if token is None else int(token)


def _refuse_long_items(catalog: Catalog, config: GenerationConfig) -> None:
    if catalog.longest_item >= config.max_seq_len:
        raise BuildError(
            f"the catalog's longest item has {catalog.longest_item} tokens but a sequence may have "
            f"{config.max_seq_len}, with its prompt; raise --max-seq-len"
        )


def _notes(
    config: GenerationConfig, files: GenerationFiles, catalog: Catalog | None
) -> Iterator[str]:
    kind = "an encoder and a decoder" if config.has_encoder else "a decoder"
    text = "text or token ids" if config.has_tokenizer else "token ids, as it has no tokenizer"
    yield f"generation: {kind} with a paged cache; it takes {text}"
    yield (
        f"generation: a step has at most {config.max_batch_size} sequences and "
        f"{config.max_num_tokens} tokens of prompts; the beam width is at most "
        f"{config.max_beam_width}"
    )
    if not config.defaults.eos_token_id and catalog is None:
        yield "generation: warning: no end token is known, so only a limit or a stop ends a text"
    if catalog is not None:
        yield f"catalog: {catalog.item_count} items of at most {catalog.longest_item} tokens"
    if ignored := unhonoured_settings(files.settings, catalog is not None):
        yield f"generation: warning: generation_config.json is not followed in {', '.join(ignored)}"
