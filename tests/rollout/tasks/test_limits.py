import gzip
import json

import pandas
import pytest

from rollout import read_tasks
from rollout.errors import InputError
from rollout.tasks.formats import rows

# Reading on to this would be another error, so a refusal for size shows that it was not reached.
NOT_TEXT = b"\xff"
LONG = b"x" * 1_000_000


@pytest.fixture
def small_rows(monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_SIZE", 1000)


@pytest.mark.parametrize(
    ("name", "data", "place"),
    [
        ("t.jsonl", b'{"prompt": "a"}\n{"prompt": "' + LONG + NOT_TEXT, "line 2"),
        # A list is decoded whole, but not parsed past that row.
        ("t.json", b'[{"prompt": "a"}, {"prompt": "' + LONG + b'"}, not JSON', "row 2"),
        ("t.csv", b"prompt\na\n" + LONG + NOT_TEXT, "line 3"),
        ("t.csv", b'prompt\na\n"' + b"x\n" * 500_000 + NOT_TEXT, "line 3"),
        ("t.parquet", pandas.DataFrame({"prompt": ["a", "x" * 1500, *"b" * 20]}).to_parquet(), "row 2"),
        ("t.parquet", pandas.DataFrame({"prompt": ["a", "x" * 9000]}).to_parquet(), "rows 1 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_over_the_limit_is_refused_early(tmp_path, small_rows, name, data, place):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}, {place}: a row is over the limit of 1,000"):
        read_tasks(tmp_path / name)


def test_a_syntax_error_in_a_long_list_is_not_taken_for_a_large_row(tmp_path, small_rows):
    (tmp_path / "t.json").write_text('[{"prompt": "a"}, {"prompt": b}' + ', {"prompt": "a"}' * 1000 + "]")
    with pytest.raises(InputError, match="row 2: not valid JSON"):
        read_tasks(tmp_path / "t.json")


def test_the_limit_is_for_a_row_and_not_for_its_file(tmp_path, small_rows):
    tasks = [{"prompt": "x" * 900}] * 100
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    pandas.DataFrame(tasks).to_csv(tmp_path / "t.csv")
    pandas.DataFrame(tasks).to_parquet(tmp_path / "t.parquet")
    assert read_tasks(tmp_path) == tasks * 3


def test_a_csv_value_may_be_longer_than_pythons_default_limit(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"prompt\n" + LONG)
    assert read_tasks(tmp_path / "t.csv") == [{"prompt": LONG.decode()}]


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_nesting(tmp_path, form):
    def read(levels):
        (tmp_path / "t.jsonl").write_text(form.format('{"a":' * levels + "1" + "}" * levels))
        return read_tasks(tmp_path / "t.jsonl")

    assert json.dumps(read(100)).count("{") == 100
    for levels in (101, 100_000):
        with pytest.raises(InputError, match="1: values are nested over the limit of 100"):
            read(levels)


def test_a_gzip_that_expands_hugely_is_refused_early(tmp_path):
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(b"{}\n" * 1_000_000) * 200 + b"not gzip")
    with pytest.raises(InputError, match="expands over the limit of 200 times"):
        read_tasks(tmp_path / "t.jsonl.gz")
