"""Rows are read alike from every usual kind of file, and a bad one is named."""

import gzip
import json
from pathlib import Path

import pytest

from harness.config.app import App
from harness.data.rows.reader import RowReader
from harness.errors import InputError

ROWS = [
    {"prompt": "007", "completion": "2024-01-31"},
    {"prompt": 'a, "b"\né', "completion": "1999-12-01"},
    {"prompt": "None", "completion": "2000-02-29"},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'prompt,completion\n007,2024-01-31\n"a, ""b""\né",1999-12-01\nNone,2000-02-29\n'


def read(location, key="path"):
    return RowReader(key, location).derive([], lambda rows: [row.cells for row in rows])


def dataset(rows=ROWS):
    from datasets import Dataset

    return Dataset.from_list(rows)


FILES = {
    "rows.jsonl": LINES.encode(),
    "rows [1].txt": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
    "rows.json": json.dumps(ROWS, indent=2).encode(),
    "rows.jsonl.gz": gzip.compress(LINES.encode()),
    "rows.csv": CSV.encode(),
    "rows.csv.gz": gzip.compress(CSV.encode()),
    "excel.CSV": (CSV.replace(",", ";").replace("a;", "a,") + ";\n").encode("utf-8-sig"),
    "rows.tsv": ("\n" + CSV.replace(",", "\t").replace("a\t", "a,") + "\n").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_text_as_it_was_written(name):
    Path(name).write_bytes(FILES[name])
    assert read(name) == ROWS


@pytest.mark.parametrize(
    ("written", "cell"),
    [
        ("NaN", None),
        ("-Infinity", None),
        (str(2**70), 2**70),
        ("1.2345678901234567e-12", 1.2345678901234567e-12),
        ('"a\tb"', "a\tb"),
        (r'"\ud83d\ude00 \ud83d"', "\U0001f600 \ufffd"),
    ],
)
def test_json_may_hold_whatever_python_reads(written, cell):
    Path("a.jsonl").write_text(f'{{"id": 1, "cell": {written}}}\n{{"id": "two"}}')
    assert read("a.jsonl") == [{"id": 1, "cell": cell}, {"id": "two", "cell": None}]


def test_parquet_and_saved_data_sets_are_read():
    from datasets import DatasetDict

    dataset().to_parquet("rows.parquet")
    dataset().save_to_disk("saved")
    DatasetDict(test=dataset(ROWS[:1]), train=dataset()).save_to_disk("splits")
    assert read("rows.parquet") == read("saved") == read("splits") == ROWS
    assert read("splits", "val_path") == ROWS[:1]


def test_several_files_are_joined_and_a_folders_test_file_is_not_trained_on():
    Path("all").mkdir()
    Path("all/train-0.jsonl").write_text(LINES)
    Path("all/train-1.csv").write_text(CSV, "utf-8")
    Path("all/test.jsonl").write_text('{"text": "held out"}')
    assert read("all") == read("all/train*") == read(["all/train-0.jsonl"] * 2) == ROWS * 2


def test_a_hub_name_is_kept_and_loaded_with_its_class_names(monkeypatch):
    calls = []

    def load_dataset(*arguments):
        calls.append(arguments)
        return {"train": dataset([{"label": "b"}, {"label": "a"}]).class_encode_column("label")}

    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    app = App()
    config = app.job(app.compose(["data=jsonl", "data.path=someone/rows:en"])).config
    assert read(config["data"]["path"]) == [{"label": "b"}, {"label": "a"}]
    assert calls == [("someone/rows", "en")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "a"', ", line 3: is not a whole JSON object"),
        ("a.jsonl", b'{"text": "a"}\n\n["a"]', ", line 3: is not an object"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "caf\xe9"}', ", line 3: is not UTF-8"),
        ("a.json", b'[\n{"text": "a"},\n{"text" "b"}]', ", line 3: is not a whole JSON object"),
        ("a.csv", "a,b\n1,2\n".encode("utf-16"), ", line 1: is not UTF-8"),
        ("a.csv", b"a,b\n1,2,3\n", ": could not be read as CSV.* in line 2, saw 3"),
        ("a.csv", b"a,a\n1,2\n", ", row 1: the header has 'a' twice"),
        ("a.csv", b"", ": is empty"),
        ("a.xlsx", b"PK", " is a spreadsheet's own file"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_place(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"^path: {name}{cause}"):
        read(name)
