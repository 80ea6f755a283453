"""What a run says about its data: what it found, and what it left out."""

from collections.abc import Sequence
from pathlib import Path

from coda_jax.models.data import files
from coda_jax.models.data.corpus import Corpus
from coda_jax.models.data.encoder import Rules
from coda_jax.models.data.rows import Packing, Rows
from coda_jax.models.data.store import TokenStore
from coda_jax.models.training.report import Report


def of_store(name: str, corpus: Corpus, store: TokenStore, is_sample: bool, report: Report) -> None:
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


def of_template(rules: Rules, stops: Sequence[int], report: Report) -> None:
    if not rules.templates.sources:
        report.fact("chat template", "none: each prompt is joined to its completion as it is")
        return
    facts = [rules.templates.origin]
    facts.append("all tokens count" if rules.train_on == "all" else "the assistant's tokens count")
    if stops:
        facts.append("turns end with " + " or ".join(rules.tokenizer.decode([t]) for t in stops))
    report.fact("chat template", "; ".join(facts))


def of_rows(topic: str, rows: Rows, packing: Packing, report: Report) -> None:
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
