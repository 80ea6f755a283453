"""Turns documents into tokens, each with a mark that says whether it is a target."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from coda_jax.models.data.chat import ChatEncoder
from coda_jax.models.data.documents import Conversation, Document, Text, TokenIds
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.records import is_blank
from coda_jax.models.data.tally import Tally
from coda_jax.models.data.templates import Templates
from coda_jax.models.data.tokenizer import Tokenizer

TrainOn = Literal["assistant", "all"]

TEXT, PROMPT, ANSWER = 0, 1, 2
"""Marks. `TEXT` and `ANSWER` are targets, but only `TEXT` makes sense without what came before."""

_GROUP_LENGTH = 1_000_000
_GROUP_DOCUMENTS = 4096
_GROUP_CONVERSATIONS = 256


class Tokens(NamedTuple):
    """A document, or a part of a long one."""

    ids: np.ndarray
    marks: np.ndarray | None = None
    """None if all are `TEXT`."""
    ends_document: bool = True


@dataclasses.dataclass(frozen=True)
class Rules:
    """All that decides which tokens a document gives."""

    tokenizer: Tokenizer
    templates: Templates
    train_on: TrainOn = "assistant"
    first_release: bool = False
    """Adds the start and end tokens also to a text that spells them out."""

    def fingerprint(self) -> str:
        templates = self.templates.sources, self.templates.date
        return repr((self.tokenizer.identity, templates, self.train_on, self.first_release))


class Encoder:
    """Encodes the documents of one corpus."""

    def __init__(self, rules: Rules, tally: Tally) -> None:
        self._rules, self._tokenizer, self._tally = rules, rules.tokenizer, tally
        self._chat: ChatEncoder | None = None
        self._endings: Counter[int] = Counter()
        self._at_start = True
        self._start_text = self._tokenizer.decode(self._tokenizer.start)
        self._end_text = self._tokenizer.decode([self._tokenizer.end])
        self.kinds: set[type] = set()

    def stops(self) -> list[int]:
        """The tokens that have ended answers."""
        # Given ids may have been cut off anywhere, so a rare ending is taken for an accident.
        usual = {token for token, n in self._endings.items() if n * 20 >= self._endings.total()}
        return sorted(
            (usual & self._tokenizer.special) | (self._chat.stops if self._chat else set())
        )

    def encode(self, documents: Iterable[Document]) -> Iterator[list[Tokens]]:
        """Yields the tokens in order, for a bounded number of documents at a time."""
        for kind, same in itertools.groupby(documents, type):
            self.kinds.add(kind)
            for group in _groups(same):
                texts = [each for each in group if isinstance(each, Text)]
                conversations = [each for each in group if isinstance(each, Conversation)]
                yield [
                    *(self._texts(texts) if texts else ()),
                    *(self._conversations(conversations) if conversations else ()),
                    *self._given(each for each in group if isinstance(each, TokenIds)),
                ]

    def _texts(self, texts: list[Text]) -> Iterator[Tokens]:
        start = np.array(self._tokenizer.start, np.uint32)
        end = np.array([self._tokenizer.end], np.uint32)
        encoded = self._tokenizer.encode([each.text for each in texts])
        for (text, ends_document), ids in zip(texts, encoded, strict=True):
            needs_start, needs_end = self._at_start and len(start) > 0, ends_document
            if not self._rules.first_release:
                if needs_start and text.lstrip().startswith(self._start_text):
                    needs_start = start[0] not in ids
                if needs_end and text.rstrip().endswith(self._end_text):
                    needs_end = end[0] not in ids
            self._at_start = ends_document
            framed = np.concatenate([start] * needs_start + [ids] + [end] * needs_end)
            yield Tokens(framed, None, ends_document)

    def _conversations(self, conversations: list[Conversation]) -> Iterator[Tokens]:
        if self._chat is None:
            count_all = self._rules.train_on == "all"
            self._chat = ChatEncoder(
                self._tokenizer, self._rules.templates, self._tally, count_all=count_all
            )
        kept = []
        for conversation in conversations:
            if self._chat.has_answer(conversation):
                kept.append(conversation)
                if any(
                    m["role"] == "user" and is_blank(m["content"]) for m in conversation.messages
                ):
                    self._tally.warn("a message of the user is empty", conversation.place)
            else:
                self._tally.warn("skipped, as it has no answer to train on", conversation.place)
        for ids, counted in self._chat.encode(kept):
            yield Tokens(ids, _marks(counted))

    def _given(self, records: Iterable[TokenIds]) -> Iterator[Tokens]:
        size = self._tokenizer.vocab_size
        for place, ids, counted in records:
            if (outside := ids[(ids < 0) | (ids >= size)]).size:
                raise InputError(
                    f"{place}: the token {outside[0]} is not among the tokenizer's {size:,}. "
                    "Name the tokenizer that made these ids with --tokenizer."
                )
            if counted is not None and self._rules.train_on == "all":
                counted = np.ones_like(counted)
            if len(ids) < 2 or (counted is not None and not counted[1:].any()):
                self._tally.warn("skipped, as it has no token to predict", place)
                continue
            targets = np.ones(len(ids), bool) if counted is None else counted
            for last in np.flatnonzero(targets & ~np.append(targets[1:], False)):
                # A line end may follow the token that ends a turn.
                is_space = last > 0 and self._tokenizer.decode([int(ids[last])]).isspace()
                self._endings[int(ids[last - is_space])] += 1
            yield Tokens(ids, None if counted is None else _marks(counted))


def _marks(counted: np.ndarray) -> np.ndarray:
    return np.where(counted, ANSWER, PROMPT).astype(np.uint8)


def _groups(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Enough at a time to keep a tokenizer's threads busy, in bounded memory."""
    group: list[Document] = []
    length = 0
    for document in documents:
        group.append(document)
        match document:
            case Text(text=text):
                length += len(text)
            case TokenIds(ids=ids):
                length += len(ids)
            case Conversation(messages=messages):
                length += max(len(str(messages)), _GROUP_LENGTH // _GROUP_CONVERSATIONS)
        if length >= _GROUP_LENGTH or len(group) >= _GROUP_DOCUMENTS:
            yield group
            group, length = [], 0
    if group:
        yield group
