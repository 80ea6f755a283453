"""Files as people save them give the tokens of clean ones, or an error with the file and line."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import tracemalloc
from pathlib import Path

import pytest

from coda_jax.models.data import corpus as corpus_module
from coda_jax.models.data.corpus import Corpus
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.lines import MAX_LINE_LENGTH
from coda_jax.models.data.store import tokenize
from coda_jax.models.data.tokenizer import ByteTokenizer

SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "notes.txt").read_text("utf-8")
RECORDS = (SAMPLES / "notes.jsonl").read_text("utf-8")
DOCUMENTS = [json.loads(line)["text"] for line in RECORDS.splitlines()]


def documents(*paths, **how):
    store = tokenize(Corpus.find(paths, **how), ByteTokenizer())
    found = []
    for start, end in zip([0, *store.ends], store.ends, strict=False):
        *text, last = store.read(start, end)
        assert last == ByteTokenizer.end
        found.append(bytes(text).decode())
    return found


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


SAVED = {
    "clean": lambda s: s,
    "bom": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n"),
    "cr": lambda s: s.replace("\n", "\r"),
    "notepad": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "blank lines": lambda s: f"\n \n{s}\n\t\n",
    "no last newline": lambda s: s.rstrip(),
    "joined with cat": lambda s: s.replace("\n", "\n\ufeff", 1),
    "gzip": lambda s: gzip.compress(s.encode()),
    "gzip of utf-16": lambda s: gzip.compress(s.encode("utf-16")),
    "bzip2": lambda s: bz2.compress(s.encode()),
    "xz": lambda s: lzma.compress(s.encode()),
}


@pytest.mark.parametrize("variant", SAVED)
def test_variants_give_the_same_documents(tmp_path, variant):
    assert documents(write(tmp_path / "a.txt", SAVED[variant](TEXT))) == [TEXT.rstrip()]
    assert documents(write(tmp_path / "a.jsonl", SAVED[variant](RECORDS))) == DOCUMENTS


def test_blank_lines_and_empty_records_are_skipped_and_counted(tmp_path):
    path = write(tmp_path / "a.jsonl", RECORDS.replace("}\n", '}\n\n{"text": " "}\n'))
    assert documents(path) == DOCUMENTS
    tally = tokenize(Corpus.find([path]), ByteTokenizer()).tally
    assert tally == {"records read from the field 'text'": 3, "empty records skipped": 3}


@pytest.mark.parametrize("field", ["Text", "content", "story"])
def test_an_unambiguous_field_is_found(tmp_path, field):
    path = write(tmp_path / "a.jsonl", RECORDS.replace('"text"', f'"{field}"'))
    assert documents(path) == DOCUMENTS


def test_options_settle_what_is_ambiguous(tmp_path):
    path = write(tmp_path / "a.dat", '{"q": "Où?", "a": "Là."}'.encode("cp1252"))
    assert documents(path, format="jsonl", text_field="a", encoding="cp1252") == ["Là."]
    assert documents(path, format="text", encoding="cp1252") == ['{"q": "Où?", "a": "Là."}']


def test_unicode_line_separators_do_not_split_a_record(tmp_path):
    assert documents(write(tmp_path / "a.jsonl", '{"text": "a\u2028b\x85c"}')) == ["a\u2028b\x85c"]


GOOD = '{"text": "fine"}\n\n'
BROKEN = [
    ("a.jsonl", GOOD + '{"text": "cut of', "line 3: invalid JSON"),
    ("a.jsonl", GOOD + '{"text": "a"}{"text": "b"}', "line 3: invalid JSON"),
    ("a.jsonl", GOOD + '{"content": "x"}', "line 3: .* no field 'text' .*'content'"),
    ("a.jsonl", GOOD + '{"text": null}', "line 3: .* is null"),
    ("a.jsonl", GOOD + '{"text": ["a"]}', "line 3: .* is an array"),
    ("a.jsonl", GOOD + '{"text": "a", "text": "b"}', "line 3: .* 2 times"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 3: .* surrogate"),
    ("a.jsonl", GOOD + "17", "line 3: .* found a number"),
    ("a.jsonl", '{"a":' * 100_000, "line 1: .* nested"),
    ("a.jsonl", '{"prompt": "a", "completion": "b"}', "line 1: .* --text-field"),
    ("a.jsonl", '{"id": "x1", "messages": []}', "line 1: .* --text-field"),
    ("a.json", '[{"text": "a"}]', "line 1: .* array"),
    ("a.txt", "\n" + GOOD, "line 2: .* --data-format"),
    ("a.txt", b"fine\n" * 5000 + b"caf\xe9\n", "line 5001: character 4 .* --encoding"),
    ("a.txt", "a\nb\n".encode("utf-16") + b"\x00\xd8a\x00", "line 3: .* utf-16-le"),
    ("a.txt", TEXT.encode("utf-16-le"), "line 1: .* NUL"),
    ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], r"line \d: .* cannot be read"),
    ("a.txt", b"PK\x03\x04abc", "is a zip archive"),
    ("a.csv", "id,text\n1,a\n", "is a table"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_broken_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name},? {message}"):
        documents(write(tmp_path / name, content))


def test_missing_and_empty_input(tmp_path):
    with pytest.raises(InputError, match=r"nowhere\.txt does not exist"):
        documents(tmp_path / "nowhere.txt")
    with pytest.raises(InputError, match="holds no file"):
        documents(tmp_path)
    with pytest.raises(InputError, match=r"no text in .*a\.txt"):
        documents(write(tmp_path / "a.txt", "\n\n"))
    with pytest.raises(InputError, match="not a known text encoding"):
        documents(tmp_path, encoding="klingon")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        documents(tmp_path / "pipe")


def test_folders_are_read_in_order_and_skipped_files_are_listed(tmp_path):
    write(tmp_path / "z.txt", "second")
    write(tmp_path / "a.TXT", "first")
    write(tmp_path / "sub" / "b.jsonl.gz", gzip.compress(b'{"text": "third"}'))
    for name in ("README.md", "main.py", ".DS_Store", ".git/a.txt"):
        write(tmp_path / name, name)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert documents(tmp_path) == ["first", "second", "third"]
    assert [path.name for path in Corpus.find([tmp_path]).skipped] == ["README.md", "main.py"]
    assert "main.py" in documents(tmp_path, format="text")


def test_a_long_file_stays_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "PIECE_LENGTH", 30)
    assert documents(write(tmp_path / "a.txt", TEXT * 5 + "\n\n")) == [(TEXT * 5).rstrip()]


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_an_oversized_line_is_refused_without_being_read(tmp_path):
    assert len(documents(write(tmp_path / "b.txt", "a" * MAX_LINE_LENGTH))[0]) == MAX_LINE_LENGTH
    gigabyte = gzip.compress(b"a" * 10**7) * 100
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(GOOD.encode()) + gigabyte)

    def refuse():
        with pytest.raises(InputError, match=r"line 3: .* limit of 8,000,000"):
            documents(path)

    assert peak_memory(refuse) < 3 * MAX_LINE_LENGTH


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_corpus(tmp_path, name):
    line = json.dumps({"text": "word " * 400}) + "\n" if name == "a.jsonl" else "word " * 400 + "\n"

    def peak(lines):
        corpus = Corpus.find([write(tmp_path / name, line * lines)])
        return peak_memory(lambda: tokenize(corpus, ByteTokenizer()))

    assert peak(20_000) < 1.2 * peak(2_000)


def test_a_store_is_reused_until_its_source_changes(tmp_path):
    path, folder = write(tmp_path / "a.txt", "one"), tmp_path / "store"

    def build():
        progress = []
        store = tokenize(Corpus.find([path]), ByteTokenizer(), folder, progress.append)
        return bytes(store.read(0, store.size - 1).tolist()), bool(progress)

    assert build() == (b"one", True)
    assert build() == (b"one", False)
    write(path, "other")
    assert build() == (b"other", True)
    write(folder / "tokens", b"o\0")
    assert build() == (b"other", True)
    write(folder / "index.json", '{"vers')
    assert build() == (b"other", True)
