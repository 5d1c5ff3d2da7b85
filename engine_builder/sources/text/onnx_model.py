"""An ONNX file with `--tokenizer`. The file gives the transformer, and the task's head is added."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnxruntime
import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from sentence_transformers.sparse_encoder.modules import SpladePooling
from torch import Tensor

from ...errors import BuildError, first_line
from ...format.markers import IDS, MASK, TYPES
from ...format.tasks import TASKS
from ...options import BuildOptions
from ..old_opsets import OLDEST_OPSET, opset_of, raised
from ..onnx_file import read_source
from ..torchscript.module import is_torch_file
from . import heads
from .classifier import label_fields
from .export import Named
from .files import read_json
from .model import TextModel
from .origin import Origin
from .sentence import load_modules, pooling_fields, with_flags_pooling
from .templated import describe_score, scored_token_ids, template_fields

# The exporter that writes old opsets ends at this one, and the other writes all later ones.
_LAST_TRACED_OPSET = 20
# No name in the user's graph begins so.
_OURS = "serrate.head/"
# A file may have other outputs of the same rank, such as each layer's states.
_USUAL_OUTPUTS = {
    "embed": ("token_embeddings", "last_hidden_state", "sentence_embedding"),
    "token-embed": ("token_embeddings", "last_hidden_state"),
}


class OnnxModel(TextModel):
    library = "ONNX Runtime and transformers' tokenizer"

    def __init__(self, origin: Origin, file: Path) -> None:
        self.origin, self.tokenizer, self._file = origin, origin.tokenizer(), file
        self._dtypes = _input_types(file)
        self._ids = scored_token_ids(origin, self.tokenizer) if origin.task == "rerank" else []
        try:
            self._session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
            ones = torch.ones((2, 3), dtype=torch.int64)
            examples = self._run({IDS: ones, MASK: ones})
        except Exception as error:
            raise BuildError(
                f"ONNX Runtime cannot run {str(file)!r} on token ids ({first_line(error)}), so its "
                "text routes could not be checked; build it without --tokenizer"
            ) from None
        self._output = self._choose_output(examples)
        self._example = examples[self._output]
        self._modules = self._modules_after(self._example.shape[-1])
        self.parts = " + ".join([repr(self._output), *(type(m).__name__ for m in self._modules)])
        self.parts += describe_score(self.tokenizer, self._ids)
        self.config = self._text_config()

    def write(self, path: Path) -> None:
        model = raised(onnx.load(self._file))
        head = self._head_graph(opset_of(model) or OLDEST_OPSET, path)
        graph, result = model.graph, TASKS[self.config.task].output
        # The file may itself have a tensor of the result's name.
        _rename(graph, result, own := f"{_OURS}the file's {result}")
        read = own if self._output == result else self._output
        for old, new in ((f"{_OURS}values", read), (_OURS + MASK, MASK), (_OURS + result, result)):
            _rename(head, old, new)
        graph.node.extend(head.node)
        graph.initializer.extend(head.initializer)
        del graph.output[:]
        graph.output.extend(head.output)
        onnx.save(model, path, save_as_external_data=True, location="model.data")

    def answer(self, text: str, query: str | None, prompt_name: str) -> np.ndarray:
        inputs = self.tokens(text, query, prompt_name)
        values = self._run(inputs)[self._output].float()
        if self._ids:
            values = heads.token_score(values[:, -1, self._ids])
        features = {"token_embeddings": values, "sentence_embedding": values, MASK: inputs[MASK]}
        with torch.no_grad():
            # Here the modules are the library's own.
            features = torch.nn.Sequential(*self._modules)(features)
        return self._shortened(features["sentence_embedding"])[0].numpy()

    def max_seq_len(self, options: BuildOptions) -> int | None:
        """The graph knows its position table better than the tokenizer, so only a flag insists."""
        stated = self.config.max_length
        positions = self.origin.files.config.get("max_position_embeddings") or 0
        # RoBERTa's table has two rows more than it has positions.
        return options.max_seq_len or (stated if stated + 2 <= positions else None)

    def _head(self, features: heads.Features) -> Tensor:
        values, mask = features["values"].float(), features[MASK]
        if self._ids:
            return heads.token_score(heads.last_token(values[..., self._ids], mask))
        if not self._modules:
            return self._shortened(values).clone()
        if isinstance(self._modules[0], SpladePooling):
            return heads.splade_pool(values, mask, self._modules[0])
        features = heads.run_modules(self._modules, {"token_embeddings": values, MASK: mask})
        return self._shortened(features["sentence_embedding"])

    def _shortened(self, values: Tensor) -> Tensor:
        width = self.origin.files.own.get("truncate_dim") if self.origin.task == "embed" else None
        return values if width is None else values[:, : int(width)]

    def _head_graph(self, opset: int, path: Path) -> onnx.GraphProto:
        names, dynamo = ["values", MASK], opset > _LAST_TRACED_OPSET
        mask = torch.from_numpy(np.ones((2, 3), self._dtypes[MASK]))
        axes = [
            {0: "batch", 1: "length"} if t.dim() > 2 or t is mask else {0: "batch"}
            for t in (self._example, mask)
        ]
        result = TASKS[self.config.task].output
        sizes: dict[str, Any] = {"dynamic_shapes": (tuple(axes),)}
        if not dynamo:
            sizes = {"dynamic_axes": dict(zip(names, axes, strict=True))}
        torch.onnx.export(
            Named(torch.nn.ModuleList(self._modules), self._head, names),
            (self._example, mask),
            path,
            input_names=names,
            output_names=[result],
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **sizes,
        )
        head = onnx.load(path)
        # Its sizes have the head's names, not the file's.
        head.graph.output[0].type.tensor_type.ClearField("shape")
        return onnx.compose.add_prefix(head, _OURS).graph

    def _run(self, inputs: Any) -> dict[str, Tensor]:
        zeros = torch.zeros_like(inputs[IDS])
        feed = {k: inputs.get(k, zeros).numpy().astype(dtype) for k, dtype in self._dtypes.items()}
        found = zip(self._session.get_outputs(), self._session.run(None, feed), strict=True)
        return {output.name: torch.from_numpy(np.asarray(value)) for output, value in found}

    def _choose_output(self, examples: dict[str, Tensor]) -> str:
        origin, task = self.origin, self.origin.task
        pools = task == "embed" and (origin.options.pooling or "Pooling" in origin.files.modules)
        per_token = bool(TASKS[task].per_token or pools or task == "sparse" or self._ids)
        # Where the tokenizer's files give the head, the file may have applied it already.
        may_be_whole = not per_token or (
            task in ("embed", "sparse") and origin.options.pooling is None
        )
        leads = [(2, 3)] * per_token + [(2,)] * may_be_whole
        for lead in leads:
            fits = [
                n for n, v in examples.items() if v.is_floating_point() and v.shape[:-1] == lead
            ]
            usual = [name for name in _USUAL_OUTPUTS.get(task, ("logits",)) if name in fits]
            # An encoder's states have the rank of logits, and BERT's pooler that of an embedding.
            other = [n for n in fits if n not in ("pooler_output", *_USUAL_OUTPUTS["token-embed"])]
            if usual or len(other) == 1:
                return (usual or other)[0]
        wanted = " or ".join("[batch, length, n]" if len(x) == 2 else "[batch, n]" for x in leads)
        found = ", ".join(f"{name!r} of rank {value.dim()}" for name, value in examples.items())
        remedy = "give --pooling" if task == "embed" and not pools else "choose another --task"
        raise BuildError(
            f"{TASKS[task].noun} needs one output of its own, {wanted}, but {str(self._file)!r} "
            f"has {found}; {remedy}"
        )

    def _modules_after(self, width: int) -> list[Any]:
        origin = self.origin
        if self._example.dim() == 2 or origin.task not in ("embed", "sparse"):
            return []
        own = load_modules(origin) if origin.files.own_task == origin.task else []
        if origin.task == "sparse":
            return own or [SpladePooling()]
        return with_flags_pooling(own, origin.options.pooling, width)

    def _text_config(self) -> Any:
        origin, files, width = self.origin, self.origin.files, self._example.shape[-1]
        settings = read_json(origin.name, "sentence_bert_config.json", files.subfolders[0]) or {}
        # The tokenizer may be that of a model for another task, whose prompts do not apply.
        own = files.own if files.own_task == origin.task.removeprefix("token-") else {}
        prompts = {key: text or "" for key, text in (own.get("prompts") or {}).items()}
        fields = {"prompts": prompts, "default_prompt": own.get("default_prompt_name")}
        if origin.options.template is not None:
            fields = template_fields(origin, self.tokenizer)
        else:
            _refuse_own_reading(origin, settings, self._modules, any(prompts.values()))
        if "classify" in origin.task:
            fields = label_fields(files, origin.task, width)
        elif origin.task == "rerank":
            fields["sigmoid"] = files.sigmoid
            if max(self._ids) >= width if self._ids else width != 1:
                raise BuildError(
                    f"{self._output!r} of {str(self._file)!r} has {width} logits but a reranker "
                    "must give 1, or one for each token of the vocabulary; choose another --task"
                )
        stated = settings.get("max_seq_length")
        fields |= pooling_fields(self._modules)
        return origin.text_config(self.tokenizer, None, stated, **fields)


def _input_types(file: Path) -> dict[str, np.dtype]:
    if is_torch_file(file):
        raise BuildError(
            f"--tokenizer is for an ONNX file but {str(file)!r} is TorchScript; export it to ONNX"
        )
    inputs = {tensor.name: tensor for tensor in read_source(file).inputs}
    if not {IDS, MASK} <= inputs.keys() <= {IDS, MASK, TYPES}:
        raise BuildError(
            f"{str(file)!r} has the inputs {', '.join(list(inputs)[:8])} but a tokenizer gives "
            f"{IDS}, {MASK} and perhaps {TYPES}; export the model with those alone"
        )
    shapes = {tuple(tensor.shape) for tensor in inputs.values()}
    if any(len(s) != 2 or any(isinstance(dim, int) for dim in s) for s in shapes):
        raise BuildError(
            f"the inputs of {str(file)!r} are {' and '.join(str(list(s)) for s in shapes)} but "
            "texts need [batch, length]; export the model with both axes dynamic"
        )
    return {name: tensor.dtype for name, tensor in inputs.items()}


def _refuse_own_reading(
    origin: Origin, settings: dict[str, Any], modules: list[Any], has_prompts: bool
) -> None:
    """sentence-transformers applies these as it loads a whole model, which is not loaded here."""
    unpooled = any(isinstance(module, Pooling) and not module.include_prompt for module in modules)
    for name, is_set in {
        "do_lower_case": settings.get("do_lower_case"),
        "a chat template": "message" in (settings.get("modality_config") or {}),
        "processing_kwargs": settings.get("processing_kwargs"),
        "include_prompt: false": unpooled and has_prompts,
    }.items():
        if is_set:
            raise BuildError(
                f"{origin.name!r} has {name}, which --tokenizer cannot apply to an ONNX file; "
                "build that folder or hub name itself"
            )


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for value in (*graph.output, *graph.value_info, *graph.initializer):
        value.name = new if value.name == old else value.name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, old, new)
