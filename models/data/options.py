"""What the user says about the data. Each field is the flag of the same name."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from coda_jax.models.data.errors import InputError

Format = Literal["text", "jsonl", "json", "csv", "parquet", "arrow"]
Layout = Literal["messages", "sharegpt", "alpaca", "prompt-completion", "text", "input-ids"]
Packing = Literal["stream", "isolated", "whole", "none"]
TrainOn = Literal["assistant", "all"]

_NEED_DATA = (
    "data_format",
    "split",
    "eval_split",
    "subset",
    "layout",
    "text_field",
    "prompt_field",
    "completion_field",
    "encoding",
    "chat_template",
    "train_on",
)


@dataclasses.dataclass(frozen=True)
class DataOptions:
    """None stands for the default, which often follows from the files. See docs/data.md."""

    data: Sequence[Path] | None = None
    eval_data: Sequence[Path] | None = None
    eval_rows: int | None = None
    split: str | None = None
    eval_split: str | None = None
    subset: str | None = None

    data_format: Format | None = None
    encoding: str | None = None
    layout: Layout | None = None
    text_field: Sequence[str] | None = None
    """Every value that was given. The last one is read, and the others get a warning."""
    prompt_field: str | None = None
    completion_field: str | None = None

    tokenizer: str | None = None
    chat_template: str | None = None
    train_on: TrainOn | None = None
    packing: Packing | None = None

    def __post_init__(self) -> None:
        if isinstance(self.text_field, str):
            object.__setattr__(self, "text_field", (self.text_field,))
        for name in _NEED_DATA:
            if getattr(self, name) and not (self.data or self.eval_data):
                raise InputError(f"--{name.replace('_', '-')} needs --data.")
        if self.eval_rows is not None and self.eval_rows < 0:
            raise InputError(f"--eval-rows must be at least 0: {self.eval_rows}.")
        if self.eval_rows == 0 and (self.eval_data or self.eval_split):
            raise InputError("--eval-rows 0 leaves --eval-data and --eval-split without effect.")
        if (self.prompt_field is None) != (self.completion_field is None):
            raise InputError("--prompt-field and --completion-field need each other.")
        if self.prompt_field is not None and self.prompt_field == self.completion_field:
            raise InputError("--prompt-field and --completion-field name the same field.")
        if self.text_field and (self.prompt_field or self.layout not in (None, "text")):
            raise InputError("--text-field reads plain text. Drop it, or the other layout's flags.")
        if self.prompt_field and self.layout not in (None, "prompt-completion"):
            raise InputError(f"--prompt-field does not go with --layout {self.layout}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not a known text encoding.") from None
