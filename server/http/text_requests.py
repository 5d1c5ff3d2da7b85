"""The bodies of the text routes, with the fields of OpenAI, Cohere, vLLM and TEI."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ...engine_builder.batching.tokenizer import Cut
from ...engine_builder.format.tasks import TASKS
from ..core.errors import RequestError, quoted
from ..core.text_tasks import TextOptions
from .json_body import as_integer

# OpenAI's API has the same limit.
MAX_TEXTS = 2048

_SOME = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
WHOLE = BeforeValidator(as_integer)
ANY_CASE = BeforeValidator(lambda value: value[:64].lower() if type(value) is str else value)
_Texts = Annotated[list[str], _SOME]
Count = Annotated[int, Field(ge=1), WHOLE]
_Format = Annotated[Literal["float", "base64"], ANY_CASE]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _known_and_set(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # pydantic would build an error for every unknown field.
        if unknown := given.keys() - cls.model_fields.keys():
            known = ", ".join(cls.model_fields)
            raise RequestError(f"{quoted(min(unknown))} is not a field; the fields are {known}")
        # Clients send null for a field that is not set.
        return {name: value for name, value in given.items() if value is not None}


class TextRequest(Fields):
    # The model must have one of these tasks.
    tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)

    model: str | None = Field(None, description="May be left out if only one model fits.")
    priority: Annotated[int, WHOLE] | None = Field(None, description="A lower one runs first.")

    def options(self) -> TextOptions:
        return TextOptions()


class Reading(Fields):
    """How texts become tokens, for a request that runs the model."""

    truncate: bool | None = Field(None, description="Cut a text that is too long, or refuse it.")
    truncation_direction: Annotated[Literal["left", "right"], ANY_CASE] | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), WHOLE] | None = Field(
        None, description="Cut to this many tokens, or with -1 to the model's limit."
    )
    prompt_name: str | None = Field(None, description="One of the model's own prompts.")

    def options(self) -> TextOptions:
        most = self.truncate_prompt_tokens
        cut = Cut(self.truncation_direction, None if most == -1 else most)
        return TextOptions(self.prompt_name, self.truncate if most is None else True, cut)


class EmbeddingsRequest(Reading, TextRequest):
    tasks = ("embed",)
    # With a union of types, pydantic would report an error once for each of them.
    input: Any = Field(description="A text or a list of texts.", examples=["Hello"])
    encoding_format: _Format | None = None
    dimensions: Count | None = None
    user: str | None = Field(None, description="Ignored.")

    def items(self) -> list[Any]:
        return items_of("input", self.input, str, list)


class InputsRequest(Reading, TextRequest):
    inputs: Any = Field(description="A text or a list of texts.", examples=["Hello"])

    def items(self) -> list[Any]:
        return items_of("inputs", self.inputs, str, list)


class EmbedRequest(InputsRequest):
    tasks = ("embed",)
    normalize: bool = True
    dimensions: Count | None = None
    encoding_format: _Format | None = Field(None, description="Ignored, as by TEI.")


class EmbedAllRequest(InputsRequest):
    tasks = ("token-embed",)


class EmbedSparseRequest(InputsRequest):
    tasks = ("sparse",)


class _Sentences(Fields):
    source_sentence: str
    sentences: _Texts


class SimilarityRequest(TextRequest):
    tasks = ("embed",)
    inputs: _Sentences
    parameters: Reading | None = None

    def options(self) -> TextOptions:
        return self.parameters.options() if self.parameters else TextOptions()


class RerankRequest(Reading, TextRequest):
    tasks = ("rerank",)
    query: str
    documents: Annotated[list[Any], _SOME] | None = Field(
        None, description="Texts, or objects with a 'text'. Gives a reply in Cohere's form."
    )
    texts: _Texts | None = Field(None, description="Gives a reply in the form of TEI.")
    top_n: Count | None = None
    raw_scores: bool = Field(False, description="Logits, without a sigmoid.")
    return_documents: bool = False
    return_text: bool = False
    max_tokens_per_doc: Count | None = None
    max_chunks_per_doc: Count | None = Field(None, description="A document is never split.")
    rank_fields: _Texts | None = Field(None, description="The one field of an object to rank.")

    @property
    def wants_chunks(self) -> bool:
        return (self.max_chunks_per_doc or 1) > 1

    def options(self) -> TextOptions:
        prompt_name, truncate, cut = super().options()
        # Cohere would score all of a long document's chunks, so cutting it must be asked for.
        truncate = bool(truncate) if self.wants_chunks else truncate
        return TextOptions(prompt_name, truncate, cut._replace(text_tokens=self.max_tokens_per_doc))

    def items(self) -> list[str]:
        if (self.documents is None) == (self.texts is None):
            raise RequestError("the body must have either 'documents' or 'texts'; give one of them")
        return self.texts or [
            each if type(each) is str else self._text_of(each, index)
            for index, each in enumerate(self.documents or [])
        ]

    def _text_of(self, document: Any, index: int) -> str:
        field, *more = self.rank_fields or ["text"]
        if more:
            raise RequestError(
                f"'rank_fields' is {quoted(self.rank_fields)} but a model reads one text for each "
                "document; name one field, or join the fields into a text"
            )
        if type(document) is not dict or type(document.get(field)) is not str:
            raise RequestError(
                f"'documents.{index}' is {quoted(document)} but must be a text, or an object with "
                f"a text under {quoted(field)}"
            )
        return document[field]


class CohereRerankRequest(RerankRequest):
    def options(self) -> TextOptions:
        options = super().options()
        return options._replace(truncate=options.truncate is not False)


class TokenizeRequest(TextRequest):
    inputs: Any = Field(description="A text or a list of texts.", examples=["Hello"])
    add_special_tokens: bool = True
    prompt_name: str | None = Field(None, description="One of the model's own prompts.")

    def options(self) -> TextOptions:
        return TextOptions(self.prompt_name)

    def items(self) -> list[str]:
        return items_of("inputs", self.inputs, str)


class DecodeRequest(TextRequest):
    ids: Any = Field(description="A list of token ids, or a list of such lists.", examples=[[0]])
    skip_special_tokens: bool = True

    def items(self) -> list[list[Any]]:
        return items_of("ids", [[]] if self.ids == [] else self.ids, list)


def items_of(field: str, given: Any, *kinds: type) -> list[Any]:
    """One item or a list of them, as a list. All are of one of `kinds`: texts, or lists of ids."""
    listed = isinstance(given, list) and not (given and type(given[0]) in (int, float))
    items: Any = given if listed else [given]
    require_count(field, items)
    if type(items[0]) not in kinds or len(set(map(type, items))) > 1:
        wanted = "a text or a list of texts" if str in kinds else "a list of ids, or of such lists"
        raise RequestError(f"{field!r} is {quoted(given)} but must be {wanted}")
    return items


def require_count(field: str, items: list[Any]) -> None:
    if not 1 <= len(items) <= MAX_TEXTS:
        raise RequestError(
            f"{field!r} has {len(items)} entries but must have 1 to {MAX_TEXTS}; "
            "send that many in one request"
        )


_Request = TypeVar("_Request", bound=TextRequest)


def validated(kind: type[_Request], document: dict[str, Any]) -> _Request:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
    where = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        fields = ", ".join(kind.model_fields)
        raise RequestError(f"the body has no {where!r}; the fields are {fields}")
    problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    raise RequestError(f"{where!r} is {quoted(first['input'])}: {problem}")
