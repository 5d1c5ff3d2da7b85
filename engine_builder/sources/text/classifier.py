"""Classifiers of texts and of tokens, which transformers' pipelines define."""

from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from torch import Tensor

from ...batching.entities import Tagger
from ...batching.scores import activated
from ...batching.tokenizer import Cut, TextTokenizer
from ...errors import BuildError
from .heads import Features
from .model import TorchModel
from .origin import MODEL_OPTIONS, Origin
from .tasks import Description

# Scores that come from the same fp32 logits differ by less.
_SCORE_ERROR = 1e-4


class Classifier(TorchModel):
    # The model's class and the pipeline of each task.
    TASKS: ClassVar = {
        "classify": ("AutoModelForSequenceClassification", "text-classification"),
        "token-classify": ("AutoModelForTokenClassification", "token-classification"),
    }

    def __init__(self, origin: Origin) -> None:
        loader = getattr(transformers, self.TASKS[origin.task][0])
        self.loaded = self.network = origin.pretrained(loader, **MODEL_OPTIONS).eval()
        self.origin, self.tokenizer = origin, origin.tokenizer()
        self.parts = type(self.network).__name__
        fields = label_fields(origin.files, origin.task, self.network.config.num_labels)
        self.config = origin.text_config(self.tokenizer, self.network, **fields)

    def forward(self, features: Features) -> Tensor:
        return self.network(**features, return_dict=True).logits

    def answer(self, text: str, query: str | None, prompt_name: str) -> np.ndarray:
        with torch.no_grad():
            return self.forward(dict(self.tokens(text, query, prompt_name)))[0].numpy()

    def misreading(self, tokenizer: TextTokenizer, text: str) -> str | None:
        self.tokenizer.model_max_length = self.config.max_length
        name: Any = self.TASKS[self.config.task][1]
        pipeline = transformers.pipeline(name, self.network, tokenizer=self.tokenizer, device="cpu")
        logits = self.answer(text, None, "")
        if self.config.task == "classify":
            theirs = pipeline(text, top_k=None, truncation=True)
            scores = activated(logits, self.config.activation).tolist()
            named = zip(self.config.labels, scores, strict=True)
            ours = [{"label": n, "score": s} for n, s in sorted(named, key=lambda e: -e[1])]
        else:
            theirs = pipeline(text, aggregation_strategy="first", ignore_labels=[])
            tagger = Tagger(tokenizer)
            (window,) = tagger.windows(text, 0, True, Cut())
            ours = tagger.entities(text, window, logits, "first", ())
        # Labels whose scores round to the same number may come in either order.
        ours, theirs = (sorted(each, key=lambda e: e.get("label", "")) for each in (ours, theirs))
        for one, other in zip([*ours, {}], [*theirs, {}], strict=False):
            apart = abs(one.get("score", 0) - other.get("score", 0))
            if apart > _SCORE_ERROR or one | {"score": 0} != other | {"score": 0}:
                return f"it gives {other or 'no more'} where the server would give {one or 'none'}"
        return None


def label_fields(files: Description, task: str, count: int) -> dict[str, Any]:
    """What a `TextConfig` says of a classifier's logits. The activation is the pipeline's."""
    named = files.config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
    if named.keys() != set(map(str, range(count))):
        raise BuildError(
            f"the model gives {count} logits but config.json of {files.name!r} has {len(named)} "
            f"labels in its id2label, which must be numbered 0 to {count - 1}; use the config that "
            "belongs to the model"
        )
    problem = files.config.get("problem_type") if task == "classify" else "single_label"
    sigmoid = problem == "multi_label_classification" or (task == "classify" and count == 1)
    return {
        "labels": [str(named[str(index)]) for index in range(count)],
        "sigmoid": sigmoid and problem != "regression",
        "softmax": not sigmoid and problem != "regression",
    }
