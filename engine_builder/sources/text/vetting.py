"""Reads a model's own description, and refuses what cannot be built before any of it is loaded."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import BuildError, first_line
from ...options import POOLINGS
from ..names import refuse_onnx_folder
from .architecture import is_native, refuse_other_task
from .files import read_json

MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_NO_CODE = "Serrate never runs a model's own code; export the model to ONNX and build that file"


@dataclass(frozen=True)
class Description:
    is_cross_encoder: bool
    has_modules: bool
    # Where each module's files are, the Transformer's first.
    subfolders: tuple[str, ...] = ("",)
    # The files whose `auto_map` is ignored.
    ignored_code: tuple[str, ...] = ()
    # The class of each module in modules.json.
    modules: tuple[str, ...] = ()


def vet(model: str, pooling: str | None, ignore_auto_map: bool = False) -> Description:
    """sentence-transformers imports the classes that these files name, so they are judged first."""
    try:
        return _vet(model, pooling, ignore_auto_map)
    except (AttributeError, KeyError, TypeError) as error:
        raise BuildError(
            f"modules.json or a config of {model!r} is damaged ({type(error).__name__}: "
            f"{first_line(error)}); save or download the model again"
        ) from None


def _vet(model: str, pooling: str | None, ignore_auto_map: bool) -> Description:
    modules = read_json(model, "modules.json") or []
    names = [_vet_module(model, module) for module in modules]
    if names and (names[0] != "Transformer" or "Transformer" in names[1:]):
        raise BuildError(
            f"{model!r} has the modules {', '.join(names)} but needs one Transformer, as the "
            "first; export the model to ONNX and build that file"
        )
    subfolders = tuple(module["path"] for module in modules) or ("",)
    config = read_json(model, "config.json", subfolders[0])
    if config is None:
        raise BuildError(
            f"{model!r} has no config.json, or does not exist; give an ONNX file, a model's "
            "folder, or a hub name such as sentence-transformers/all-mpnet-base-v2"
        )
    if os.path.isdir(model) and not any(any(Path(model).rglob(name)) for name in _WEIGHTS):
        refuse_onnx_folder(model)
    coded = _vet_auto_map(model, config, subfolders[0], ignore_auto_map)
    _vet_limit(model, "tokenizer_config.json", subfolders[0], "model_max_length")
    if modules:
        # The library would pass over this file if it could not get it.
        _vet_limit(model, "sentence_bert_config.json", subfolders[0], "max_seq_length")
    own = (read_json(model, "config_sentence_transformers.json") if modules else None) or {}
    kind = own.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise BuildError(
            f"{model!r} is a {kind!r} but must be a SentenceTransformer or a CrossEncoder; "
            "export it to ONNX and build that file"
        )
    architectures = config.get("architectures") or []
    classifies = any(name.endswith("ForSequenceClassification") for name in architectures)
    crosses = kind == "CrossEncoder" or (classifies and not modules and pooling is None)
    refuse_other_task(model, config, pools=not crosses)
    if crosses:
        _vet_score(model, config, own)
    if pooling is not None and (crosses or "Pooling" in names):
        raise BuildError(f"--pooling is {pooling!r} but {model!r} has its own; leave the flag out")
    if pooling is None and not crosses and "Pooling" not in names:
        raise _no_pooling_error(model, architectures)
    return Description(crosses, bool(modules), subfolders, coded, tuple(names))


def _vet_limit(model: str, file: str, subfolder: str, key: str) -> None:
    limit = (read_json(model, file, subfolder) or {}).get(key)
    if limit is not None and (not isinstance(limit, int | float) or math.isnan(limit)):
        raise BuildError(
            f"{file} of {model!r} gives {key} as {limit!r} but it must be a number, such as 512"
        )


def _no_pooling_error(model: str, architectures: list[str]) -> BuildError:
    flag = f"give --pooling with one of {', '.join(POOLINGS)}"
    if head := next((name for name in architectures if re.search("For[A-Z]|Head", name)), None):
        return BuildError(
            f"{model!r} is a {head}, a model for another task than embedding or reranking; for "
            "that task, export it to ONNX and build that file, or for embeddings from the layers "
            f"below its head, {flag}"
        )
    return BuildError(
        f"{model!r} does not say how its tokens become one embedding; {flag}, as its model "
        "card says"
    )


def _vet_auto_map(
    model: str, config: dict[str, Any], subfolder: str, ignore: bool
) -> tuple[str, ...]:
    """The files that name code. That code may differ from transformers' class of the same name."""
    tokenizer = read_json(model, "tokenizer_config.json", subfolder) or {}
    files = {"config.json": config, "tokenizer_config.json": tokenizer}
    coded = tuple(name for name, content in files.items() if content.get("auto_map"))
    if not coded:
        return ()
    found = f"{model!r} names code of its own in the 'auto_map' of {' and '.join(coded)}"
    if not is_native(config):
        raise BuildError(
            f"{found}, and transformers has no native {config.get('model_type')!r}. {_NO_CODE}"
        )
    if not ignore:
        # The flag cannot help a model of another task.
        refuse_other_task(model, config, pools=False)
        raise BuildError(
            f"{found}, which Serrate never runs; give --ignore-auto-map to build transformers' "
            f"native {config['model_type']!r}, which may differ from that code, or export the "
            "model to ONNX and build that file"
        )
    return coded


def _vet_module(model: str, module: dict[str, Any]) -> str:
    kind, path = module["type"], PurePosixPath(module["path"])
    name = kind.rpartition(".")[2]
    if not kind.startswith("sentence_transformers.") or name not in MODULES:
        raise BuildError(
            f"{model!r} has the module {kind!r} but the known ones are sentence-transformers' "
            f"{', '.join(MODULES)}; export the model to ONNX and build that file"
        )
    if path.is_absolute() or ".." in path.parts:
        raise BuildError(
            f"{model!r} has a module at {module['path']!r}, outside its folder; move it inside"
        )
    if name in ("Pooling", "Dense", "LayerNorm"):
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
    elif name != "Pooling" and os.path.isdir(model):
        folder = Path(model, subfolder)
        lacking = None if any(any(folder.glob(each)) for each in _WEIGHTS) else "model.safetensors"
    if lacking:
        raise BuildError(
            f"{model!r} has a {name} module but no {PurePosixPath(subfolder, lacking)}; save or "
            "download the model again, with its subfolders"
        )


def _vet_score(model: str, config: dict[str, Any], own: dict[str, Any]) -> None:
    for activation in (
        own.get("activation_fn"),
        config.get("sentence_transformers", {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    ):
        if activation is not None and not (
            activation.startswith("torch.nn.") and activation.endswith((".Identity", ".Sigmoid"))
        ):
            raise BuildError(
                f"{model!r} scores with {activation!r} but must use torch.nn.Identity or "
                "torch.nn.Sigmoid; change that in its config"
            )
