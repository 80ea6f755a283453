"""Finds the data that the options name, and tokenizes it."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from coda_jax.models.data import generation
from coda_jax.models.data.corpus import Corpus, Reading
from coda_jax.models.data.encoder import Rules
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.first_release import FirstReleaseTokenizer
from coda_jax.models.data.layouts import Layout, LayoutName
from coda_jax.models.data.rows import Packing
from coda_jax.models.data.store import TokenStore, tokenize
from coda_jax.models.data.templates import find_templates
from coda_jax.models.data.tokenizer import (
    ByteTokenizer,
    PretrainedTokenizer,
    Tokenizer,
    find_folder,
)
from coda_jax.models.training import data_report
from coda_jax.models.training.data_options import DataOptions
from coda_jax.models.training.report import Report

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
        data_report.of_store(name, corpus, stores[name], is_sample, report)
    summaries = [store.summary for store in stores.values()]
    if any(summary.has_conversations for summary in summaries):
        data_report.of_template(rules, stores["data"].summary.stops, report)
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
