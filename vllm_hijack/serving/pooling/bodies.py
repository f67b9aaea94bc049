"""The bodies that the routes for pooling take, with later vLLM's names for their fields."""

from typing import Any, Literal, Optional, Union

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

Texts = Union[str, list[str]]


class Settings(BaseModel):
    """`/v1/embeddings` takes these too, though vLLM's own body for it may lack them."""

    model_config = ConfigDict(extra="forbid", strict=True)

    truncate_prompt_tokens: Optional[int] = None
    use_activation: Optional[bool] = None


class _Body(Settings):
    model: Optional[str] = None
    user: Optional[str] = None


class Classify(_Body):
    input: Union[Texts, list[int], list[list[int]]]
    add_special_tokens: bool = True


class Pool(Classify):
    task: Optional[str] = None
    dimensions: Optional[int] = None
    encoding_format: Literal["float", "base64"] = "float"


class Score(_Body):
    text_1: Texts = Field(validation_alias=AliasChoices("text_1", "queries", "data_1"))
    text_2: Texts = Field(validation_alias=AliasChoices("text_2", "documents", "items", "data_2"))


class Rerank(_Body):
    query: str
    documents: Texts
    top_n: Optional[int] = Field(default=None, ge=0)
    return_documents: Optional[bool] = True


ROUTES: dict[str, Any] = {
    "/classify": Classify,
    "/pooling": Pool,
    **dict.fromkeys(("/score", "/v1/score"), Score),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Rerank),
}
#: The key in a request's scope under which the gate leaves one of these.
GIVEN = "vllm_hijack.pooling"
