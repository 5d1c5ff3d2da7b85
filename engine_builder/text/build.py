"""vet -> load -> export -> the usual build -> add the tokenizer -> check from text"""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from ..build import build_file
from ..errors import BuildError
from ..format import folder
from ..format.config import EngineConfig, TextConfig
from ..format.folder import TOKENIZER
from ..options import BuildOptions
from ..sources.names import default_target
from ..sources.text.vetting import vet

logger = logging.getLogger("serrate")


def build_text_engine(
    model: str | PathLike[str], output: str | PathLike[str] | None, options: BuildOptions
) -> Path:
    name = os.fspath(model)
    if find_spec("sentence_transformers") is None:
        raise BuildError(
            f"{name!r} is not a file, and building from a hub name or a model's folder needs "
            "more packages; install Serrate with the extra [text]"
        )
    for option in ("min_shapes", "opt_shapes", "max_shapes", "jagged"):
        if getattr(options, option):
            raise BuildError(
                f"--{option.replace('_', '-')} does not apply to a text model; "
                "use --max-batch-size, --max-seq-len and --max-num-tokens"
            )
    target = default_target(name) if output is None else Path(output)
    folder.refuse_foreign_files(target)
    logger.info("loading %r", name)
    description = vet(name, options.pooling)
    from ..check.text import check_text
    from ..sources.text.export import export
    from ..sources.text.model import load_model, text_config

    with _libraries_quiet():
        loaded = load_model(name, description, options.pooling)
    text = text_config(name, loaded, options)

    def finish(staging: Path, config: EngineConfig) -> None:
        tokenizer = loaded.tokenizer.backend_tokenizer.to_str()
        (staging / TOKENIZER).write_text(tokenizer, encoding="utf-8")
        config.text = text
        folder.write_config(staging, config)
        # Pruning changes the answers on purpose.
        answers = config.check.status == "passed" and options.sparsity != "prune"
        logger.info("checking it against sentence-transformers")
        with _libraries_quiet():
            result = check_text(name, loaded, staging, config, answers)
        config.notes += [_summary([type(module).__name__ for module in loaded], text), result]

    with TemporaryDirectory(prefix="serrate-") as scratch:
        logger.info("exporting it to ONNX")
        with _libraries_quiet():
            export(name, loaded, text, path := Path(scratch, "model.onnx"))
        return build_file(path, target, replace(options, max_seq_len=text.max_length), finish)


def _summary(modules: list[str], text: TextConfig) -> str:
    named = [name + " (default)" * (name == text.default_prompt) for name in text.prompts]
    used = [label for label, prompt in zip(named, text.prompts.values(), strict=True) if prompt]
    prompts = f"; prompts {', '.join(used)}" if used else ""
    limit = f"at most {text.max_length} tokens"
    return f"text: {' + '.join(modules)}, for {text.route}; {limit}{prompts}"


@contextmanager
def _libraries_quiet() -> Iterator[None]:
    """The exporter's warnings are for its developers. `--verbose` shows them."""
    from transformers.utils import logging as theirs

    with ExitStack() as stack:
        if not logger.isEnabledFor(logging.DEBUG):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            for each in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
                stack.callback(each.setLevel, each.level)
                each.setLevel(logging.ERROR)
            if theirs.is_progress_bar_enabled():
                theirs.disable_progress_bar()
                stack.callback(theirs.enable_progress_bar)
        yield
