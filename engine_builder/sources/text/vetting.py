"""Reads a model's own description, and refuses what cannot be built before any of it is loaded."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ...errors import BuildError, first_line
from ...options import POOLINGS
from ..names import refuse_onnx_folder

MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_NO_CODE = "Serrate never runs a model's own code; export the model to ONNX and build that file"


@dataclass(frozen=True)
class Description:
    is_cross_encoder: bool
    has_modules: bool


def vet(model: str, pooling: str | None) -> Description:
    """sentence-transformers imports the classes that these files name, so they are judged first."""
    try:
        return _vet(model, pooling)
    except (AttributeError, KeyError, TypeError) as error:
        raise BuildError(
            f"modules.json or a config of {model!r} is damaged ({type(error).__name__}: "
            f"{first_line(error)}); save or download the model again"
        ) from None


def _vet(model: str, pooling: str | None) -> Description:
    modules = _read(model, "modules.json") or []
    names = [_vet_module(model, module) for module in modules]
    if names and (names[0] != "Transformer" or "Transformer" in names[1:]):
        raise BuildError(
            f"{model!r} has the modules {', '.join(names)} but needs one Transformer, as the "
            "first; export the model to ONNX and build that file"
        )
    config = _read(model, "config.json", modules[0]["path"] if modules else "")
    if config is None:
        raise BuildError(
            f"{model!r} has no config.json, or does not exist; give an ONNX file, a model's "
            "folder, or a hub name such as sentence-transformers/all-mpnet-base-v2"
        )
    if os.path.isdir(model) and not any(any(Path(model).rglob(name)) for name in _WEIGHTS):
        refuse_onnx_folder(model)
    if "auto_map" in config:
        raise BuildError(f"config.json of {model!r} names code in 'auto_map'. {_NO_CODE}")
    if modules:
        # It holds the length limit, and the library passes over a file that it cannot get.
        _read(model, "sentence_bert_config.json", modules[0]["path"])
    own = (_read(model, "config_sentence_transformers.json") if modules else None) or {}
    kind = own.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise BuildError(
            f"{model!r} is a {kind!r} but must be a SentenceTransformer or a CrossEncoder; "
            "export it to ONNX and build that file"
        )
    classifies = any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
    )
    crosses = kind == "CrossEncoder" or (classifies and not modules and pooling is None)
    if crosses:
        _vet_score(model, config, own)
    if pooling is not None and (crosses or "Pooling" in names):
        raise BuildError(f"--pooling is {pooling!r} but {model!r} has its own; leave the flag out")
    if pooling is None and not crosses and "Pooling" not in names:
        raise BuildError(
            f"{model!r} does not say how its tokens become one embedding; give --pooling with "
            f"one of {', '.join(POOLINGS)}, as its model card says"
        )
    return Description(crosses, bool(modules))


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
    if name == "Dense":
        activation = (_read(model, "config.json", str(path)) or {}).get("activation_function")
        # The library would put Tanh in its place, with only a warning.
        if activation is not None and not activation.startswith("torch.nn."):
            raise BuildError(f"{model!r} has the activation {activation!r}. {_NO_CODE}")
    return name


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


def _read(model: str, name: str, subfolder: str = "") -> Any:
    """One of the model's JSON files, or None if it has none."""
    relative = str(PurePosixPath(subfolder, name))
    path = Path(model, relative) if os.path.isdir(model) else _download(model, relative)
    try:
        return json.loads(path.read_bytes()) if path and path.exists() else None
    except (OSError, ValueError) as error:
        raise BuildError(
            f"cannot read {relative} of {model!r}: {first_line(error)}; "
            "save or download the model again"
        ) from None


def _download(model: str, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(model, name))
    except LocalEntryNotFoundError as error:
        # Taking it for absent would build another model. A mirror's 404, or the cache, says it is.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if status != 404 and try_to_load_from_cache(model, name) is None:
            raise BuildError(
                f"{model!r} is not a file or a folder, the hub cannot be reached, and its cache "
                f"lacks {name}; connect and unset HF_HUB_OFFLINE, or give the model's folder"
            ) from None
        return None
    except EntryNotFoundError:
        return None
    # The hub's client raises the errors of whichever HTTP library it uses.
    except Exception as error:
        raise BuildError(
            f"{model!r} is not a file or a folder, and the hub does not give it "
            f"({first_line(error)}); check the name, and set HF_TOKEN for a private model"
        ) from None
