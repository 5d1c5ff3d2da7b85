"""Tells a model folder or a hub name from a file. It imports nothing heavy."""

import os
import re
from os import PathLike
from pathlib import Path

from ..errors import BuildError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDINGS = (".onnx", ".ort", ".pb", ".pt", ".pth", ".ts", ".engine", ".plan", ".npz")


def is_text_model(model: str | PathLike[str]) -> bool:
    """A mistyped path must give an error here, and never be sent to the hub."""
    if os.path.isdir(model):
        described = any(Path(model, name).exists() for name in ("modules.json", "config.json"))
        return described and not Path(model, "graph.onnx").exists()
    return (
        isinstance(model, str)
        and _HUB_NAME.fullmatch(model) is not None
        and not model.lower().endswith(_FILE_ENDINGS)
        and not os.path.lexists(model.partition("/")[0])
    )


def refuse_wrong_path(model: str | PathLike[str]) -> None:
    """Say what to give instead of a path that is missing, or a folder that holds no text model."""
    if not isinstance(model, str | PathLike):
        raise BuildError(
            f"the model is a {type(model).__name__} but must be a path or a hub name; "
            "write it to a file with torch.onnx.export or onnx.save"
        )
    if os.path.isdir(model) and not os.access(model, os.R_OK | os.X_OK):
        raise BuildError(f"cannot read the folder {str(model)!r}; check its permissions")
    if is_text_model(model):
        return
    model = os.fspath(model)
    if os.path.isdir(model):
        if all(Path(model, name).exists() for name in ("graph.onnx", "config.json")):
            raise BuildError(
                f"{model!r} is an engine already; serve it, or give the model that it came from"
            )
        refuse_onnx_folder(model)
        raise BuildError(
            f"{model!r} is a folder with no config.json; give an ONNX or TorchScript file, or a "
            "folder that save_pretrained wrote"
        )
    try:
        os.stat(model)
    except OSError as error:
        could_be_name = "/" not in model and not model.lower().endswith(_FILE_ENDINGS)
        remedy = "check the path" + ", or give a hub name whole, as OWNER/NAME" * could_be_name
        raise BuildError(f"cannot read {model!r}: {error.strerror}; {remedy}") from None


def refuse_wrong_tokenizer(tokenizer: str | PathLike[str]) -> None:
    if os.path.isfile(tokenizer):
        raise BuildError(
            f"--tokenizer is the file {os.fspath(tokenizer)!r} but must be a folder or a hub name; "
            "give the folder that holds it"
        )
    if not (os.path.isdir(tokenizer) or is_text_model(tokenizer)):
        raise BuildError(
            f"--tokenizer is {os.fspath(tokenizer)!r}, which is no folder; check the path, or give "
            "a hub name whole, as OWNER/NAME"
        )


def refuse_onnx_folder(model: str) -> None:
    """What Optimum exports has a text model's config, but its weights only as ONNX."""
    path = Path(model)
    exported = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
    if exported:
        raise BuildError(
            f"{model!r} is a folder that holds ONNX, not a PyTorch text model; "
            f"give the file, as in {str(exported[0])!r}, and for the text routes the folder as "
            "--tokenizer"
        )


def default_target(model: str | PathLike[str]) -> Path:
    """Beside a file or a folder, or in the working directory for a hub name."""
    if not is_text_model(model):
        return Path(model).with_suffix(".engine")
    if not os.path.isdir(model):
        return Path(os.fspath(model).partition("/")[2] + ".engine")
    path = Path(model)
    if path.name in ("", ".."):
        path = path.resolve()
    # Not `with_suffix`: a model's name often has a dot, as in v1.5.
    return path.with_name(path.name + ".engine")
