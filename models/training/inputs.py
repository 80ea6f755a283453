"""The data of a run: tokenized files, and the batches that come from them."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from coda_jax.models.data import files, generation
from coda_jax.models.data.corpus import Corpus, Reading
from coda_jax.models.data.encoder import Rules
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.first_release import FirstReleaseTokenizer
from coda_jax.models.data.layouts import Layout, LayoutName
from coda_jax.models.data.order import RowOrder
from coda_jax.models.data.rows import Packing, Rows
from coda_jax.models.data.store import TokenStore, tokenize
from coda_jax.models.data.templates import find_templates
from coda_jax.models.data.tokenizer import (
    ByteTokenizer,
    PretrainedTokenizer,
    Tokenizer,
    find_folder,
)
from coda_jax.models.training.data_options import DataOptions
from coda_jax.models.training.placement import Placement
from coda_jax.models.training.report import Report
from coda_jax.models.training.step import Batch

IDENTITY = {
    "tokens": "the tokens of --data (the files, the way they are read, the tokenizer or the "
    "chat template)",
    "held_out": "the number of rows held out (--eval-rows, --eval-data)",
    "rules": "the version of the rules by which files become tokens",
    "date": "the day that the chat template prints",
}
"""What a resumed run must find unchanged, in words."""

_RULES = 2
_EVAL_ROWS = 64
_MOST_GROWTH = 4


@dataclasses.dataclass(frozen=True)
class Data:
    """The tokens of `--data`, and of the held-out data if that is given apart."""

    store: TokenStore
    eval_store: TokenStore | None
    eval_rows: int | None
    packing: Packing
    rules: Rules
    model_folder: Path | None

    @property
    def tokenizer(self) -> Tokenizer:
        return self.rules.tokenizer

    @property
    def vocab_needed(self) -> int:
        """The least vocabulary of a model for this data: it may lack unused added tokens."""
        stores = filter(None, (self.store, self.eval_store))
        return max(self.tokenizer.core_size, *(each.summary.largest_token + 1 for each in stores))

    @property
    def has_prompts(self) -> bool:
        """Whether some tokens are context, and no targets."""
        return self.store.summary.prompt_tokens > 0

    def default_length(self, usual: int, context: int) -> int:
        """`usual`, doubled up to twice so that a row holds any conversation, within `context`."""
        length = usual
        while length < min(self.store.summary.longest_example, _MOST_GROWTH * usual):
            length *= 2
        return min(length, context)

    def write_tokenizer(self, folder: Path, report: Report) -> None:
        """Completes an export whose weights and config are in `folder`."""
        self.tokenizer.save(folder)
        generation.name_end_token(folder, self.tokenizer)
        generation.write_templates(folder, self.tokenizer, self.rules.templates)
        generation.write_stops(folder, self.tokenizer, self.store.summary.stops, self.model_folder)
        if isinstance(self.tokenizer, ByteTokenizer):
            return
        if not generation.reads_back(folder, self.tokenizer):
            report.fact(
                "warning",
                "for this type of model, AutoTokenizer splits text in another way than this run "
                "did. Load the export's tokenizer with PreTrainedTokenizerFast.from_pretrained",
            )


def check_paths(options: DataOptions, written: Iterable[Path | None]) -> None:
    """Refuses data that is missing, or that holds a folder in `written`. It downloads nothing."""
    paths = [*(options.data or ()), *(options.eval_data or ())]
    for path, folder in itertools.product(paths, filter(None, written)):
        if folder.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{folder} lies in {path}, and would be read as data.")
    _find_corpora(options, first_release=False)


def load_data(
    options: DataOptions,
    report: Report,
    *,
    model_folder: Path | None = None,
    cache: Path | None = None,
    saved: Mapping[str, object] | None = None,
) -> Data:
    """Tokenizes the data, and reports what it found.

    Args:
        options: What to read, and how.
        report: Gets the facts and the warnings.
        model_folder: The checkpoint that training starts from, if any. It brings the tokenizer.
        cache: A folder that keeps the tokens for the next time.
        saved: `Batches.identity` of the run that is being resumed.
    """
    first_release = saved is not None and saved.get("rules", 1) == 1
    corpora = _find_corpora(options, first_release)
    tokenizer = _find_tokenizer(options.tokenizer, model_folder, first_release, report)
    date = str(saved["date"]) if saved and "date" in saved else None
    templates = find_templates(tokenizer, options.chat_template, date)
    rules = Rules(tokenizer, templates, options.train_on or "assistant", first_release)
    for name in (options.text_field or [])[:-1]:
        report.fact("warning", f"only the last --text-field is read: {name!r} is not trained on")

    stores = {}
    for name, corpus in corpora.items():
        with report.waiting("Tokenizing") as update:
            stores[name] = tokenize(
                corpus, rules, cache and cache / name, lambda n: update(f"Tokenizing: {n:,} tokens")
            )
        is_sample = name == "data" and not options.data
        _report_store(name, corpus, stores[name], is_sample, report)
    summaries = [store.summary for store in stores.values()]
    if any(summary.has_conversations for summary in summaries):
        _report_template(rules, stores["data"].summary.stops, report)
    elif options.chat_template:
        report.fact(
            "warning", "--chat-template goes into the export, but no record is a conversation"
        )
    usual: Packing = "stream" if all(summary.only_text for summary in summaries) else "whole"
    return Data(
        stores["data"],
        stores.get("eval-data"),
        options.eval_rows,
        options.packing or usual,
        rules,
        model_folder,
    )


def _find_corpora(options: DataOptions, first_release: bool) -> dict[str, Corpus]:
    """The corpus `data`, and the corpus `eval-data` if there is one."""
    layout: Layout | LayoutName | None = options.layout or ("text" if first_release else None)
    if options.text_field:
        layout = Layout("text", (options.text_field[-1],))
    if options.prompt_field is not None and options.completion_field is not None:
        layout = Layout("prompt-completion", (options.prompt_field, options.completion_field))
    reading = Reading(options.data_format, options.encoding or "utf-8", layout, first_release)

    def find(paths: Sequence[Path], split: str | None, flag: str) -> Corpus:
        if split is not None and all(path.is_file() for path in paths):
            raise InputError(f"{flag} needs a folder or a hub dataset, and {paths[0]} is a file.")
        return Corpus.find(paths, reading, split, options.subset)

    # With only a held-out split named, training on all of a folder would include that split.
    takes_both = options.eval_split is not None and not options.eval_data
    split = options.split or ("train" if takes_both else None)
    corpora = {}
    if held_out := options.eval_data or (options.data if takes_both else None):
        corpora["eval-data"] = find(held_out, options.eval_split, "--eval-split")
    data = find(options.data, split, "--split") if options.data else Corpus.standard_library()
    corpora = {"data": data} | corpora

    sources = [(corpus, source) for corpus in corpora.values() for source in corpus.sources]
    if options.subset and all(isinstance(source, Path) for _, source in sources):
        raise InputError("--subset needs a hub dataset.")
    names_fields = (
        options.text_field or options.prompt_field or options.layout not in (None, "text")
    )
    if names_fields and all(corpus.is_plain_text(source) for corpus, source in sources):
        flag = "--text-field" if options.text_field else "--layout or --prompt-field"
        raise InputError(f"{flag} needs a file of records, such as .jsonl, or --data-format.")
    return corpora


def _find_tokenizer(
    name: str | None, model_folder: Path | None, first_release: bool, report: Report
) -> Tokenizer:
    folder = model_folder if name is None else None
    if name not in (None, "bytes"):
        folder = find_folder("--tokenizer", str(name))
    report.fact("tokenizer", name or ("the model's" if folder else "bytes"))
    if folder is None:
        return ByteTokenizer()
    with report.waiting("Loading the tokenizer"):
        return FirstReleaseTokenizer(folder) if first_release else PretrainedTokenizer(folder)


def _report_store(
    name: str, corpus: Corpus, store: TokenStore, is_sample: bool, report: Report
) -> None:
    summary = store.summary
    facts = f"{summary.tokens:,} tokens" + " of Python's standard library" * is_sample
    if summary.prompt_tokens:
        facts += f", of which {summary.tokens - summary.prompt_tokens:,} count"
    how = ", ".join(f"{what}: {count:,}" for what, count in summary.counts.items())
    report.fact(name, f"{facts} ({how})")
    if corpus.skipped:
        names = ", ".join(str(path) for path in corpus.skipped[:3])
        more = f" and {len(corpus.skipped) - 3:,} more" if len(corpus.skipped) > 3 else ""
        report.fact("not read", f"{names}{more} (name a file with --data to read it)")
    for warning in summary.warnings:
        report.fact("warning", warning)
    if name == "data":
        _warn_of_splits(corpus, report)


def _warn_of_splits(corpus: Corpus, report: Report) -> None:
    def first_in(*splits: str) -> Path | None:
        paths = (source for source in corpus.sources if isinstance(source, Path))
        named = (p for p in paths for s in splits if files.is_in_split(p, p.parent.parent, s))
        return next(named, None)

    held_out, training = first_in("test", "validation", "valid", "val"), first_in("train")
    if held_out and training and held_out != training:
        report.fact("warning", f"{held_out} is trained on too. --split train reads only that split")


def _report_template(rules: Rules, stops: Sequence[int], report: Report) -> None:
    if not rules.templates.sources:
        report.fact("chat template", "none: each prompt is joined to its completion as it is")
        return
    facts = [rules.templates.origin]
    facts.append("all tokens count" if rules.train_on == "all" else "the assistant's tokens count")
    if stops:
        facts.append("turns end with " + " or ".join(rules.tokenizer.decode([t]) for t in stops))
    report.fact("chat template", "; ".join(facts))


class Batches:
    """The batch of any step, and the held-out batches. Making this touches no device."""

    def __init__(
        self,
        data: Data,
        placement: Placement,
        *,
        length: int,
        batch_size: int,
        accumulate: int,
        seed: int,
    ) -> None:
        _check_size(length, batch_size)
        self.placement, self._data, self._batch_size = placement, data, batch_size
        self.shape = (accumulate, placement.micro_batch_size(batch_size, accumulate))
        self._rows = self._eval_rows = _make_rows("--data", data.store, length, data.packing)
        count, wanted = len(self._rows), data.eval_rows
        if data.eval_store is not None:
            self._order = RowOrder(count, 0, seed)
            self._eval_rows = _make_rows("--eval-data", data.eval_store, length, data.packing)
            available = len(self._eval_rows)
            self._eval_order = RowOrder(available, min(wanted or available, available), seed)
        else:
            if wanted is None:
                wanted = min(_EVAL_ROWS, max(count // 20, 1), count - 1)
            if wanted >= count:
                raise InputError(
                    f"--eval-rows {wanted} leaves none of the {count} rows to train on."
                )
            self._order = self._eval_order = RowOrder(count, wanted, seed)
        self.rows_per_epoch = count - self._order.held_out
        self.held_out_rows = self._eval_order.held_out
        bounds = [rows.max_documents() for rows in {self._rows, self._eval_rows}]
        self.max_documents = max(filter(None, bounds), default=None)

    @property
    def identity(self) -> dict[str, str | int]:
        """What a checkpoint keeps of the data. `IDENTITY` describes the keys."""
        rules = self._data.rules
        identity: dict[str, str | int] = {
            "tokens": self._data.store.summary.digest,
            "held_out": self._order.held_out,
            "rules": 1 if rules.first_release else _RULES,
        }
        if rules.templates.date and self._data.store.summary.has_conversations:
            identity["date"] = rules.templates.date
        return identity

    def training(self, step: int) -> Batch:
        """The batch of `step`, counted from 1."""
        numbers = self._order.training_rows((step - 1) * self._batch_size, step * self._batch_size)
        return self.placement.load(self._rows, numbers, self.shape)

    def held_out(self) -> Iterator[Batch]:
        size = self.shape[1]
        for start in range(0, self.held_out_rows, size):
            numbers = self._eval_order.held_out_rows(start, start + size)
            yield self.placement.load(self._eval_rows, numbers, (size,))

    def probe(self) -> Batch:
        """One micro-batch of training rows, shaped like the held-out batches."""
        size = self.shape[1]
        return self.placement.load(self._rows, self._order.training_rows(0, size), (size,))

    def example(self) -> list[tuple[str, bool]]:
        """The first document of the first step, as runs of text that count or do not."""
        tokens, counted = self._rows.first_document(int(self._order.training_rows(0, 1)[0]))
        decode, runs, shown = self._data.tokenizer.decode, [], 0
        for stop in [*np.flatnonzero(np.diff(counted)) + 1, len(tokens)]:
            # From the start each time, as a token's text can depend on the one before it.
            text = decode(tokens[:stop].tolist())
            if stop < len(tokens):
                text = text.rstrip("\ufffd")  # Part of a character.
            runs.append((text[shown:], bool(counted[stop - 1])))
            shown = len(text)
        return [run for run in runs if run[0]]

    def describe(self, report: Report) -> None:
        """Reports how full the rows are, and what did not fit."""
        _report_rows("rows", self._rows, self._data.packing, report)
        if self._eval_rows is not self._rows:
            _report_rows("eval rows", self._eval_rows, self._data.packing, report)


class Sweep:
    """Every row of the data once, in batches of shape `[rows, length]`."""

    def __init__(self, data: Data, placement: Placement, *, length: int, batch_size: int) -> None:
        _check_size(length, batch_size)
        self._placement, self._packing = placement, data.packing
        self._rows = _make_rows("--data", data.store, length, data.packing)
        self.rows = len(self._rows)
        self._size = placement.micro_batch_size(min(batch_size, self.rows), 1)
        self.max_documents = self._rows.max_documents()

    def __len__(self) -> int:
        return -(-self.rows // self._size)

    def __iter__(self) -> Iterator[Batch]:
        for start in range(0, self.rows, self._size):
            numbers = np.arange(start, min(start + self._size, self.rows))
            yield self._placement.load(self._rows, numbers, (self._size,))

    def describe(self, report: Report) -> None:
        _report_rows("rows", self._rows, self._packing, report)


def _check_size(length: int, batch_size: int) -> None:
    if length * batch_size >= 1 << 31:
        raise InputError(
            f"--batch-size {batch_size:,} and --length {length:,} give {length * batch_size:,} "
            "tokens in a step. The limit is 2**31 - 1."
        )


def _make_rows(flag: str, store: TokenStore, length: int, packing: Packing) -> Rows:
    rows = Rows(store, length, packing)
    if not len(rows):
        raise InputError(
            f"No answer in {flag} starts within --length {length:,} tokens. "
            f"--length {store.summary.longest_example:,} holds every conversation."
        )
    return rows


def _report_rows(topic: str, rows: Rows, packing: Packing, report: Report) -> None:
    losses = rows.losses
    facts = f"{len(rows):,}, {rows.fullness:.1%} full (--packing {packing})"
    if losses.empty_rows:
        facts += f"; {losses.empty_rows:,} more dropped, as no token of theirs counts"
    report.fact(topic, facts)
    if losses.targets:
        report.fact(
            "warning",
            f"conversations longer than a row: {losses.truncated:,} truncated, and "
            f"{losses.dropped:,} dropped with no answer left. That loses {losses.targets:,} "
            f"counted tokens; --length {rows.length_for_all:,} would keep all",
        )
