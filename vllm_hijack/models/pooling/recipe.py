"""How one model turns a text into its result. The driver decides, and it is among the facts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from vllm_hijack.checkpoint.sentence_files import Dense

#: What the class gives: hidden states, logits for the whole text, or logits for each token.
Head = Literal["none", "text", "token"]
#: The names that vLLM has had for each task.
TASKS = {
    **dict.fromkeys(("embed", "embedding"), "embed"),
    **dict.fromkeys(("reward", "token_classify"), "reward"),
    "classify": "classify",
    "score": "score",
}


@dataclass(frozen=True)
class Recipe:
    head: Head
    #: What a request gets that names no task.
    task: str
    #: How many numbers an embedding or a row of logits has.
    width: int
    #: Modes of sentence-transformers, whose results are joined. With none, every row is kept.
    modes: tuple[str, ...]
    #: What follows the pooling, in order. None normalises.
    steps: tuple[Dense | None, ...] = ()
    #: The class in `torch.nn` that goes over the logits.
    activation: str = "Identity"
    #: Only the rows of this token are kept, and only these columns.
    step_tag: int | None = None
    columns: tuple[int, ...] = ()
    #: The length of an embedding for a request that names none.
    dimensions: int | None = None
    #: A text that is too long is cut, as sentence-transformers does, and not refused.
    truncates: bool = False
    from_left: bool = False
    lower_case: bool = False
    prefix: str = ""
    #: Padding changes no result, so texts of different lengths may share a forward.
    pads: bool = False
    #: Patterns of the modules that vLLM's layers must not replace.
    kept: frozenset[str] = frozenset()

    @property
    def tasks(self) -> tuple[str, ...]:
        if self.head == "none":  # two texts are scored by the cosine of their embeddings
            return ("embed", "score") if self.modes else ("reward",)
        if self.head == "token":
            return ("reward",)
        return ("classify", "score", "reward") if self.width == 1 else ("classify", "reward")
