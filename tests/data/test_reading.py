"""Files as people save them give the tokens of clean ones, or an error with the file and line."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import re

import pytest

from coda_jax.models.data import corpus as corpus_module
from coda_jax.models.data.errors import InputError
from coda_jax.models.data.lines import MAX_LINE_LENGTH
from tests.data.helpers import SAMPLES, load, peak_memory, texts, write

TEXT = (SAMPLES / "notes.txt").read_text("utf-8")
RECORDS = (SAMPLES / "notes.jsonl").read_text("utf-8")
DOCUMENTS = [json.loads(line)["text"] for line in RECORDS.splitlines()]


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
    assert texts(write(tmp_path / "a.txt", SAVED[variant](TEXT))) == [TEXT.rstrip()]
    assert texts(write(tmp_path / "a.jsonl", SAVED[variant](RECORDS))) == DOCUMENTS


def test_blank_lines_and_empty_records_are_skipped_and_counted(tmp_path):
    path = write(tmp_path / "a.jsonl", RECORDS.replace("}\n", '}\n\n{"text": " "}\n'))
    assert texts(path) == DOCUMENTS
    assert "records as text ('text'): 3" in load(path).said
    assert "a.jsonl, line 3 and 2 more: skipped, as the text is empty" in load(path).said


@pytest.mark.parametrize("field", ["Text", "content", "story"])
def test_an_unambiguous_field_is_found(tmp_path, field):
    path = write(tmp_path / "a.jsonl", RECORDS.replace('"text"', f'"{field}"'))
    assert texts(path) == DOCUMENTS


def test_options_settle_what_is_ambiguous(tmp_path):
    path = write(tmp_path / "a.dat", '{"q": "Où?", "a": "Là."}'.encode("cp1252"))
    assert texts(path, data_format="jsonl", text_field="a", encoding="cp1252") == ["Là."]
    assert texts(path, data_format="text", encoding="cp1252") == ['{"q": "Où?", "a": "Là."}']


def test_unicode_line_separators_do_not_split_a_record(tmp_path):
    assert texts(write(tmp_path / "a.jsonl", '{"text": "a\u2028b\x85c"}')) == ["a\u2028b\x85c"]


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
    ("a.jsonl", '{"title": "a", "story": "b"}', "line 1: .* --text-field"),
    ("a.jsonl", '{"id": "x1", "tags": []}', "line 1: .* --text-field"),
    ("a.json", '[\n{"text": "a"},\n{"text": 1}]', r"line 3 \(record 2\): .* is a number"),
    ("a.json", '[{"text": "a"},\n{\n"text" "b"}]', "line 3: invalid JSON"),
    ("a.json", '[{"text": "a"},\n{"text": "b', "line 2: invalid JSON"),
    ("a.json", '[{"text": "a"}\n', "line 2: .* after record 1"),
    ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: more follows the array"),
    ("a.json", '["a", "b"]', "line 1 .*found a string"),
    ("a.json", '{"data": [{"text": "a"}]}', "line 1: .* jq -c '.data"),
    ("a.json", "[" + '{"a":' * 100_000, "line 1 .* nested"),
    ("a.txt", "\n" + GOOD, "line 2: .* --data-format"),
    ("a.txt", b"fine\n" * 5000 + b"caf\xe9\n", "line 5001: the byte 0xe9 .* --encoding"),
    ("a.txt", "a\nb\n".encode("utf-16") + b"\x00\xd8a\x00", "line 3: .* not valid utf-16"),
    ("a.txt", TEXT.encode("utf-16-le"), "line 1: .* NUL"),
    ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], r"line \d: .* cannot be read"),
    ("a.txt", b"PK\x03\x04abc", "is a zip archive"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: the row has 3 cells"),
    ("a.csv", "id,text\n1,a\n2\n", "line 3: the row has 1 cells"),
    ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: invalid CSV"),
    ("a.csv", "text,text\na,b\n", "line 2: .* 2 times"),
    ("a.csv", "no header\nfor this\n", "line 2: .* --text-field"),
    ("a.parquet", b"PAR1 cut off", "row 1: the table cannot be read"),
    ("a.arrow", b"ARROW1 cut off", "row 1: the table cannot be read"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_broken_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name},? {message}"):
        texts(write(tmp_path / name, content))


def test_missing_and_empty_input(tmp_path):
    with pytest.raises(InputError, match=r"nowhere\.txt does not exist"):
        texts(tmp_path / "nowhere.txt")
    with pytest.raises(InputError, match="holds no file"):
        texts(tmp_path)
    with pytest.raises(InputError, match=r"no text to train on in .*a\.txt"):
        texts(write(tmp_path / "a.txt", "\n\n"))
    with pytest.raises(InputError, match="not a known text encoding"):
        texts(tmp_path, encoding="klingon")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        texts(tmp_path / "pipe")


def test_folders_are_read_in_order_and_skipped_files_are_listed(tmp_path):
    write(tmp_path / "z.txt", "second")
    write(tmp_path / "a.TXT", "first")
    write(tmp_path / "sub" / "b.jsonl.gz", gzip.compress(b'{"text": "third"}'))
    for name in ("README.md", "main.py", ".DS_Store", ".git/a.txt"):
        write(tmp_path / name, name)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert texts(tmp_path) == ["first", "second", "third"]
    assert re.search(r"not read +\S+README.md, \S+main.py \(", load(tmp_path).said)
    assert "main.py" in texts(tmp_path, data_format="text")


def test_a_long_file_stays_one_document(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "PIECE_LENGTH", 30)
    assert texts(write(tmp_path / "a.txt", TEXT * 5 + "\n\n")) == [(TEXT * 5).rstrip()]


def test_an_oversized_line_is_refused_without_being_read(tmp_path):
    assert len(texts(write(tmp_path / "b.txt", "a" * MAX_LINE_LENGTH))[0]) == MAX_LINE_LENGTH
    gigabyte = gzip.compress(b"a" * 10**7) * 100
    path = write(tmp_path / "a.jsonl.gz", gzip.compress(GOOD.encode()) + gigabyte)

    def refuse():
        with pytest.raises(InputError, match=r"line 3: .* limit of 8,000,000"):
            texts(path)

    assert peak_memory(refuse) < 3 * MAX_LINE_LENGTH
