"""What transformers' own classes say of the model that a config.json describes."""

import inspect
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from ...errors import BuildError

_REMEDY = (
    "Serrate builds only text models from a folder or a hub name, so export this one to ONNX and "
    "build that file"
)


def is_native(config: dict[str, Any]) -> bool:
    from transformers import CONFIG_MAPPING

    return config.get("model_type") in CONFIG_MAPPING


def refuse_other_task(model: str, config: dict[str, Any], pools: bool) -> None:
    """`pools` says that the model must give a vector for each token."""
    import transformers

    if "model_type" not in config:
        raise BuildError(
            f"config.json of {model!r} has no 'model_type', so it is no text model of "
            f"transformers; {_REMEDY}"
        )
    if not is_native(config):
        raise BuildError(
            f"config.json of {model!r} has the model_type {config['model_type']!r}, which "
            f"transformers {transformers.__version__} does not have; upgrade transformers, or "
            "export the model to ONNX and build that file"
        )
    found = transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[config["model_type"]], ())
    bases: Any = found if isinstance(found, tuple) else (found,)
    saved = [getattr(transformers, name, None) for name in config.get("architectures") or ()]
    kind: Any = next(filter(None, (*bases, *saved)), None)
    if kind is None:
        return
    label = next(filter(None, saved), kind).__name__
    forward = inspect.signature(kind.forward)
    if "input_ids" not in forward.parameters and kind.main_input_name != "input_ids":
        raise BuildError(
            f"{model!r} is not a text model: it is a {label}, which takes "
            f"{_other_inputs(kind) or 'other inputs'} ({kind.main_input_name}); {_REMEDY}"
        )
    results = (forward.return_annotation, *get_args(forward.return_annotation))
    outputs = {field.name for each in results if is_dataclass(each) for field in fields(each)}
    if pools and outputs and not outputs & {"last_hidden_state", "encoder_last_hidden_state"}:
        also = f" also takes {_other_inputs(kind)} and" if _other_inputs(kind) else ""
        raise BuildError(
            f"{model!r} is not a text model that can be pooled: it is a {label}, which{also} "
            f"gives no vector for each token; {_REMEDY}"
        )


def _other_inputs(kind: Any) -> str:
    named = getattr(kind, "input_modalities", ())
    names = [named] if isinstance(named, str) else named
    return " and ".join(name for name in names if name != "text")
