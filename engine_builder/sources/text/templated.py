"""Rerankers that read the text of `--template`, and score with a head or with a token's logit."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ...errors import BuildError
from ...format.markers import IDS, MASK
from . import heads
from .model import TorchModel
from .origin import MODEL_OPTIONS, Origin
from .sentence import load_modules, score_ids


class TemplateReranker(TorchModel):
    def __init__(self, origin: Origin) -> None:
        self.origin, self.tokenizer = origin, origin.tokenizer()
        self._ids = scored_token_ids(origin, self.tokenizer)
        self._has_encoder = origin.pretrained(transformers.AutoConfig).is_encoder_decoder
        loader: Any = transformers.AutoModelForSequenceClassification
        if self._ids:
            seq2seq, causal = transformers.AutoModelForSeq2SeqLM, transformers.AutoModelForCausalLM
            loader = seq2seq if self._has_encoder else causal
        self.loaded = self.network = origin.pretrained(loader, **MODEL_OPTIONS).eval()
        self.network.config.use_cache = False
        self.parts = type(self.network).__name__ + describe_score(self.tokenizer, self._ids)
        fields = template_fields(origin, self.tokenizer)
        self.config = origin.text_config(self.tokenizer, self.network, **fields)

    def forward(self, features: heads.Features) -> Tensor:
        if not self._ids:
            return self.network(**features).logits
        with heads.only_logits_of(self.network, self._ids):
            if not self._has_encoder:
                logits = heads.last_token(self.network(**features).logits, features[MASK])
                return heads.token_score(logits)
            ids, mask = features[IDS], features[MASK]
            hidden = self.network.get_encoder()(input_ids=ids, attention_mask=mask)[0]
            # The decoder masks the padding too, but only this shows the builder that it is unused.
            encoded = (heads.blanked(hidden, mask),)
            return heads.token_score(self._first_step(mask, encoder_outputs=encoded))

    def answer(self, text: str, query: str | None, prompt_name: str) -> np.ndarray:
        inputs = self.tokens(text, query, prompt_name)
        with torch.no_grad():
            if not self._ids:
                return self.network(**inputs).logits[0].numpy()
            if self._has_encoder:
                logits = self._first_step(inputs[MASK], input_ids=inputs[IDS])
            else:
                logits = self.network(**inputs).logits[:, -1]
        return heads.token_score(logits[:, self._ids])[0].numpy()

    def _first_step(self, mask: Tensor, **inputs: Any) -> Tensor:
        """The logits of the first token that an encoder-decoder would write."""
        token = self.network.generation_config.decoder_start_token_id
        if token is None:
            raise BuildError(
                f"{self.origin.name!r} does not say which token starts its decoder; put "
                "decoder_start_token_id in its generation_config.json"
            )
        start = torch.full((mask.shape[0], 1), token)
        return self.network(**inputs, attention_mask=mask, decoder_input_ids=start).logits[:, 0]


def template_fields(origin: Origin, tokenizer: Any) -> dict[str, Any]:
    """What a `TextConfig` says of a reranker with `--template`."""
    template = str(origin.options.template)
    own, whole = (tokenizer(template, add_special_tokens=add)[IDS] for add in (False, True))
    for end in (0, -1):
        if own[end] == whole[end] and own[end] in tokenizer("")[IDS][end:][:1] and own != whole:
            raise BuildError(
                f"--template has {tokenizer.convert_ids_to_tokens(own[end])!r} where the tokenizer "
                "adds that token itself, so the model would read it twice; leave it out"
            )
    return {"templates": {"": template}, "sigmoid": origin.files.sigmoid}


def scored_token_ids(origin: Origin, tokenizer: Any) -> list[int]:
    """Those of `--score-tokens`, or else of the model's LogitScore module, if it has one."""
    if not origin.options.score_tokens:
        return score_ids(load_modules(origin)[-1]) if "LogitScore" in origin.files.modules else []
    ids = [_token_id(origin.name, tokenizer, word) for word in origin.options.score_tokens]
    if len(set(ids)) < len(ids):
        raise BuildError(
            f"both of --score-tokens are the token {ids[0]}, so every score would be 0; give two "
            "different tokens"
        )
    return ids


def describe_score(tokenizer: Any, ids: list[int]) -> str:
    named = [f"{tokenizer.convert_ids_to_tokens(each)!r} ({each})" for each in ids]
    return f", scoring the logit of {' less that of '.join(named)}" if ids else ""


def _token_id(name: str, tokenizer: Any, word: str) -> int:
    """A word as the model would write it first, which for T5 is not its bare spelling."""
    ids = tokenizer(word, add_special_tokens=False)[IDS]
    if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
        return ids[0]
    if (spelled := tokenizer.backend_tokenizer.token_to_id(word)) is not None:
        return spelled
    raise BuildError(
        f"--score-tokens has {word!r}, which the tokenizer of {name!r} reads as "
        f"{tokenizer.convert_ids_to_tokens(ids)[:8]}, but it must be one known token; give the "
        "token as the vocabulary spells it"
    )
