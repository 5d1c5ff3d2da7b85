"""What follows the transformer, written so that the builder sees that padding never reaches it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor
from torch.nn import functional

from ...errors import BuildError
from ...format.markers import MASK, POOLED

# Below any normalised activation, and within fp16's range.
_LOWEST = -6e4
# SPLADE's logits exist for this many words of the vocabulary at a time.
_VOCABULARY_STEP = 4096

Features = dict[str, Any]


def pool(hidden: Tensor, mask: Tensor, counted: Tensor | None, modes: Sequence[str]) -> Tensor:
    """[batch, length, width] -> [batch, width * len(modes)], by sentence-transformers' modes.

    `counted` is 0 at the tokens of a prompt that the pooling leaves out.
    """
    real = mask.unsqueeze(-1).to(hidden.dtype)
    kept = real if counted is None else real * (counted != 0).unsqueeze(-1).to(hidden.dtype)

    def total(weights: Tensor) -> Tensor:
        # The builder trusts only a factor that comes from the mask alone.
        return ((hidden if counted is None else hidden * real) * weights).sum(1)

    def one(mode: str) -> Tensor:
        if mode == "cls" and counted is None:
            return hidden[:, 0]
        if mode == "max":
            visible = torch.where(real != 0, hidden, _LOWEST)
            visible = visible if counted is None else torch.where(kept != 0, visible, _LOWEST)
            return visible.amax(1)
        if mode in ("cls", "lasttoken"):
            rank = kept.cumsum(1)
            wanted = 1 if mode == "cls" else kept.sum(1, keepdim=True)
            return total(kept * (rank == wanted).to(hidden.dtype))
        weights = kept * real.cumsum(1) if mode == "weightedmean" else kept
        count = weights.sum(1).clamp(min=1)
        return total(weights) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)

    return torch.cat([one(mode) for mode in modes], 1) if len(modes) > 1 else one(modes[0])


def run_modules(modules: Iterable[torch.nn.Module], features: Features) -> Features:
    """sentence-transformers' modules, with our pooling in place of its own."""
    counted, mask = features.pop(POOLED, None), features[MASK]
    for module in modules:
        if isinstance(module, Pooling):
            hidden = features["token_embeddings"]
            features["sentence_embedding"] = pool(hidden, mask, counted, pooling_modes(module))
        else:
            features = module(features)
    return features


def pooling_modes(module: Pooling) -> Sequence[str]:
    return [module.pooling_mode] if isinstance(module.pooling_mode, str) else module.pooling_mode


def splade_pool(logits: Tensor, mask: Tensor, settings: Any) -> Tensor:
    """[batch, length, words] -> [batch, words], as the `SpladePooling` in `settings` does."""

    def activated(values: Tensor) -> Tensor:
        values = values.relu().log1p()
        return values.log1p() if settings.activation_function == "log1p_relu" else values

    if settings.pooling_strategy == "max":
        # The activation never falls, so it is needed only for the greatest logit.
        return activated(pool(logits, mask, None, ["max"]))
    return (activated(logits) * mask.unsqueeze(-1).to(logits.dtype)).sum(1)


def splade(model: Any, logits_of: Callable[[], Tensor], mask: Tensor, settings: Any) -> Tensor:
    """Pools the vocabulary in steps, so that no tensor is [batch, length, vocabulary]."""
    seen: list[Any] = []
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return splade_pool(logits_of(), mask, settings)
    with head.register_forward_hook(lambda _, given, result: seen.extend([given[0], result])):
        logits = logits_of()
    # A model that changes its last layer's result must be pooled whole.
    if len(seen) != 2 or seen[1] is not logits:
        return splade_pool(logits, mask, settings)
    # This ends the packed part of the graph, which would hold every step's logits at once.
    hidden = blanked(seen[0], mask)
    steps = (
        slice(at, at + _VOCABULARY_STEP) for at in range(0, len(head.weight), _VOCABULARY_STEP)
    )
    return torch.cat([splade_pool(_some_logits(head, hidden, s), mask, settings) for s in steps], 1)


def blanked(values: Tensor, mask: Tensor) -> Tensor:
    """Zero at the padding, so that what follows cannot depend on what was computed there."""
    return values * mask.unsqueeze(-1).to(values.dtype)


@contextmanager
def only_logits_of(model: Any, token_ids: Sequence[int]) -> Iterator[None]:
    """The model's last layer gives only these logits. What the model then does to them stays."""
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        raise BuildError(
            f"a {type(model).__name__} has no linear layer that gives each token's logit; export "
            "the model to ONNX and build that file with --tokenizer"
        )

    def chosen(_: Any, given: tuple[Tensor], unused: Tensor) -> Tensor:
        return _some_logits(head, given[0], torch.tensor(token_ids))

    with head.register_forward_hook(chosen):
        yield


def token_score(logits: Tensor) -> Tensor:
    """[batch, 1 or 2] -> [batch, 1]: the first logit, less the second if there is one."""
    return logits if logits.shape[1] == 1 else logits[:, :1] - logits[:, 1:]


def last_token(values: Tensor, mask: Tensor) -> Tensor:
    return pool(values, mask, None, ["lasttoken"])


def _some_logits(head: torch.nn.Linear, hidden: Tensor, words: slice | Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias[words]
    return functional.linear(hidden, head.weight[words], bias)
