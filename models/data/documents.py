"""The three kinds of document that records and files are read into."""

from typing import NamedTuple

import numpy as np

from coda_jax.models.data.records import Record


class Text(NamedTuple):
    """Plain text, or a part of a long text."""

    text: str
    ends_document: bool = True


class Conversation(NamedTuple):
    place: str
    messages: list[Record]
    """As `transformers` takes them."""
    counted: list[bool]
    """For each of the assistant's messages, whether to train on it."""
    variables: Record
    """What else the template gets, such as `tools`."""
    is_pair: bool = False
    """Whether this was a prompt and a completion, which can also be joined with no template."""


class TokenIds(NamedTuple):
    place: str
    ids: np.ndarray
    counted: np.ndarray | None
    """For each token, whether it is a target. None if the record does not say."""


type Document = Text | Conversation | TokenIds
