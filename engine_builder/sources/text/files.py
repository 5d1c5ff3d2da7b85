"""Reads a text model's files, from its folder or from the hub, as people save them."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from ...errors import BuildError, first_line

# The files that the libraries read. A folder may hold others, which need not be valid.
_JSON = ("config.json", "modules.json", "config_sentence_transformers.json", "*.index.json")
_JSON += ("sentence_*_config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json")
_JSON += ("special_tokens_map.json", "added_tokens.json")
_TEXT = ("vocab.txt", "merges.txt")


def require_package(package: str, model: str | None) -> None:
    """Names the extra that has `package`. With no `model`, it is `--tokenizer` that needs it."""
    if find_spec(package) is None:
        what = f"{model!r} is not a file, and building from a hub name or a model's folder"
        raise BuildError(
            f"{what if model else '--tokenizer'} needs more packages; "
            "run: pip install 'serrate[text]'"
        )


def read_json(model: str, name: str, subfolder: str = "") -> Any:
    """One of the model's JSON files, or None if it has none."""
    relative = str(PurePosixPath(subfolder, name))
    path = Path(model, relative) if os.path.isdir(model) else _download(model, relative)
    if path is None or not os.path.lexists(path):
        return None
    with _naming(model, relative):
        document = json.loads(path.read_bytes())
        if not isinstance(document, list if name == "modules.json" else dict):
            raise ValueError(f"it holds {json.dumps(document)[:40]}")
    return document


def clean_copy(model: str, subfolders: Iterable[str], copy: Path) -> str:
    """What the libraries should load. They take only plain UTF-8, and `1.0` for no integer.

    The copy of a folder has its configs and vocabularies written again, and links to the rest.
    """
    if not os.path.isdir(model):
        return model
    folders = {Path(each) for each in ("", *subfolders) if Path(model, each).is_dir()}
    folders |= {parent for folder in folders for parent in folder.parents}
    for folder in sorted(folders):
        (copy / folder).mkdir()
        for path in Path(model, folder).iterdir():
            if (relative := folder / path.name) in folders:
                continue
            with _naming(model, str(relative)):
                content = _clean(model, relative)
            if content is None:
                (copy / relative).symlink_to(path.absolute())
            else:
                (copy / relative).write_bytes(content)
    return str(copy)


def refuse_damaged_weights(model: str, subfolders: Iterable[str]) -> None:
    """For a load that failed: the libraries' errors do not say which file they were reading."""
    import torch
    from safetensors import safe_open

    for folder in subfolders:
        safe = sorted(Path(model, folder).glob("model*.safetensors"))
        for path in safe or sorted(Path(model, folder).glob("pytorch_model*.bin")):
            with _naming(model, str(path.relative_to(model)), Exception):
                if safe:
                    safe_open(path, "pt")
                else:
                    torch.load(path, map_location="meta", weights_only=True)


@contextmanager
def _naming(model: str, file: str, caught: type[Exception] = ValueError) -> Iterator[None]:
    try:
        yield
    except (OSError, caught) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, UnicodeError):
            cause = f"it is not UTF-8 ({cause})"
        raise BuildError(
            f"cannot read {file} of {model!r}: {cause}; mend the file, or save or download the "
            "model again"
        ) from None


def _clean(model: str, file: Path) -> bytes | None:
    if file.name in _TEXT:
        return Path(model, file).read_bytes().decode("utf-8-sig").replace("\r\n", "\n").encode()
    # macOS leaves a hidden "._name" beside each file that it copies.
    if file.name.startswith(".") or not any(fnmatchcase(file.name, name) for name in _JSON):
        return None
    document = read_json(model, file.name, str(file.parent))
    if file.name == "config.json" and "model_type" in document:
        return json.dumps(_as_declared(document)).encode()
    return json.dumps(_whole(document)).encode()


def _whole(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and value >= 0 else value


def _as_declared(config: dict[str, Any]) -> dict[str, Any]:
    """transformers refuses `1.0` for a field that is an int, and `1` for one that is a float."""
    from transformers import CONFIG_MAPPING

    if config["model_type"] not in CONFIG_MAPPING:
        return config
    declared = CONFIG_MAPPING[config["model_type"]]
    fields, result = getattr(declared, "__dataclass_fields__", {}), {}
    for key, value in config.items():
        field = fields.get(declared.attribute_map.get(key, key))
        types = _plain_types(field.type) if field else set()
        if isinstance(value, dict) and "model_type" in value:
            value = _as_declared(value)
        elif float in types:
            value = float(value) if type(value) is int and int not in types else value
        elif int in types or field is None:
            # What no field declares, such as `num_labels`, may be a count. A dict holds settings.
            value = value if field is None and isinstance(value, dict) else _whole(value)
        result[key] = value
    return result


def _plain_types(annotation: Any) -> set[Any]:
    """`list[int] | None` gives int and NoneType."""
    return {kind for each in get_args(annotation) for kind in _plain_types(each)} or {annotation}


def _download(model: str, name: str) -> Path | None:
    require_package("huggingface_hub", model)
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
