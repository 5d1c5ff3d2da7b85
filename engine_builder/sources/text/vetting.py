"""Reads a model's own description, and refuses what cannot be built before any of it is loaded."""

import math
import os
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import BuildError, first_line
from ...options import BuildOptions
from ..names import refuse_onnx_folder
from .architecture import is_native, refuse_other_task
from .files import read_json
from .tasks import Description, choose_task

# The modules that may follow the Transformer, in each kind of sentence-transformers' model.
_EMBEDDING = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_MODULES = {
    "SentenceTransformer": _EMBEDDING,
    "CrossEncoder": (*_EMBEDDING, "LogitScore"),
    "SparseEncoder": ("SpladePooling",),
}
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_NO_CODE = "Serrate never runs a model's own code; export the model to ONNX and build that file"


def vet(model: str, options: BuildOptions) -> tuple[Description, str]:
    """sentence-transformers imports the classes that these files name, so they are judged first.

    Returns the task too. With `--tokenizer`, `model` is that, and needs no weights and no config.
    """
    try:
        return _vet(model, options)
    except (AttributeError, KeyError, TypeError) as error:
        raise BuildError(
            f"modules.json or a config of {model!r} is damaged ({type(error).__name__}: "
            f"{first_line(error)}); save or download the model again"
        ) from None


def _vet(model: str, options: BuildOptions) -> tuple[Description, str]:
    modules = read_json(model, "modules.json") or []
    own = (read_json(model, "config_sentence_transformers.json") if modules else None) or {}
    kind = own.get("model_type", "SentenceTransformer") if modules else None
    if kind is not None and kind not in _MODULES:
        raise BuildError(
            f"{model!r} is a {kind!r} but must be one of {', '.join(_MODULES)}; export it to "
            "ONNX and build that file"
        )
    names = [_vet_module(model, module, str(kind)) for module in modules]
    if names and (names[0] != "Transformer" or "Transformer" in names[1:]):
        raise BuildError(
            f"{model!r} has the modules {', '.join(names)} but needs one Transformer, as the "
            "first; export the model to ONNX and build that file"
        )
    subfolders = tuple(module["path"] for module in modules) or ("",)
    config = read_json(model, "config.json", subfolders[0])
    is_whole = options.tokenizer is None
    if config is None and is_whole:
        raise BuildError(
            f"{model!r} has no config.json, or does not exist; give an ONNX file, a model's "
            "folder, or a hub name such as sentence-transformers/all-mpnet-base-v2"
        )
    if is_whole and not has_weights(model):
        refuse_onnx_folder(model)
    config = config or {}
    coded = _vet_auto_map(model, config if is_whole else None, subfolders[0], options)
    _vet_limit(model, "tokenizer_config.json", subfolders[0], "model_max_length")
    if modules:
        # The library would pass over this file if it could not get it.
        _vet_limit(model, "sentence_bert_config.json", subfolders[0], "max_seq_length")
    description = Description(model, config, own, kind, tuple(names), subfolders, coded)
    if is_whole:
        wanted = description.own_task if options.task == "auto" else options.task
        refuse_other_task(model, config, pools=wanted in ("embed", None))
    if (task := choose_task(description, options)) == "rerank":
        _vet_score(description)
    return description, task


def has_weights(model: str) -> bool:
    """Whether a folder has PyTorch's weights. A hub name is taken to."""
    return not os.path.isdir(model) or any(any(Path(model).rglob(name)) for name in _WEIGHTS)


def _vet_limit(model: str, file: str, subfolder: str, key: str) -> None:
    limit = (read_json(model, file, subfolder) or {}).get(key)
    if limit is not None and (not isinstance(limit, int | float) or math.isnan(limit)):
        raise BuildError(
            f"{file} of {model!r} gives {key} as {limit!r} but it must be a number, such as 512"
        )


def _vet_auto_map(
    model: str, config: dict[str, Any] | None, subfolder: str, options: BuildOptions
) -> tuple[str, ...]:
    """The files that name code. That code may differ from transformers' class of the same name.

    `config` is None where only the tokenizer is loaded.
    """
    tokenizer = read_json(model, "tokenizer_config.json", subfolder) or {}
    files = {"config.json": config or {}, "tokenizer_config.json": tokenizer}
    coded = tuple(name for name, content in files.items() if content.get("auto_map"))
    if not coded:
        return ()
    found = f"{model!r} names code of its own in the 'auto_map' of {' and '.join(coded)}"
    if config is not None and not is_native(config):
        raise BuildError(
            f"{found}, and transformers has no native {config.get('model_type')!r}. {_NO_CODE}"
        )
    if not options.ignore_auto_map:
        if config is not None:
            # The flag cannot help a model of another task.
            refuse_other_task(model, config, pools=False)
        native = "tokenizer" if config is None else repr(config["model_type"])
        raise BuildError(
            f"{found}, which Serrate never runs; give --ignore-auto-map to build transformers' "
            f"native {native}, which may differ from that code, or export the model to ONNX and "
            "build that file"
        )
    return coded


def _vet_module(model: str, module: dict[str, Any], model_kind: str) -> str:
    kind, path = module["type"], PurePosixPath(module["path"])
    name, known = kind.rpartition(".")[2], ("Transformer", *_MODULES[model_kind])
    # Older sparse encoders have this name for theirs.
    name = "Transformer" if name == "MLMTransformer" else name
    if not kind.startswith("sentence_transformers.") or name not in known:
        raise BuildError(
            f"{model!r} has the module {kind!r} but those of a {model_kind} are "
            f"sentence-transformers' {', '.join(known)}; export the model to ONNX and build that "
            "file"
        )
    if path.is_absolute() or ".." in path.parts:
        raise BuildError(
            f"{model!r} has a module at {module['path']!r}, outside its folder; move it inside"
        )
    if name in ("Pooling", "Dense", "LayerNorm", "LogitScore", "SpladePooling"):
        _vet_module_files(model, name, str(path))
    if name == "Dense":
        activation = (read_json(model, "config.json", str(path)) or {}).get("activation_function")
        # The library would put Tanh in its place, with only a warning.
        if activation is not None and not activation.startswith("torch.nn."):
            raise BuildError(f"{model!r} has the activation {activation!r}. {_NO_CODE}")
    return name


def _vet_module_files(model: str, name: str, subfolder: str) -> None:
    lacking = None
    if read_json(model, "config.json", subfolder) is None:
        lacking = "config.json"
    elif name in ("Dense", "LayerNorm") and os.path.isdir(model):
        folder = Path(model, subfolder)
        lacking = None if any(any(folder.glob(each)) for each in _WEIGHTS) else "model.safetensors"
    if lacking:
        raise BuildError(
            f"{model!r} has a {name} module but no {PurePosixPath(subfolder, lacking)}; save or "
            "download the model again, with its subfolders"
        )


def _vet_score(description: Description) -> None:
    for activation in description.activations:
        if not (
            activation.startswith("torch.nn.") and activation.endswith((".Identity", ".Sigmoid"))
        ):
            raise BuildError(
                f"{description.name!r} scores with {activation!r} but must use torch.nn.Identity "
                "or torch.nn.Sigmoid; change that in its config"
            )
