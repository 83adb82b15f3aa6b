import gzip
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout import read_tasks
from rollout.errors import InputError
from rollout.tasks.formats import arrow_rows, rows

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


@pytest.mark.parametrize(("text", "times"), [(b"{}\n", 5_000_000), (b'{"a":0},', 2_000_000)])
def test_a_gzip_of_few_bytes_but_very_many_rows_or_mappings_is_refused(tmp_path, text, times):
    (tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(text * times))
    with pytest.raises(InputError, match="expands over the limit of 200 times"):
        read_tasks(tmp_path / "t.jsonl.gz")


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int32), [text])


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


@pytest.mark.parametrize(
    "column",
    [
        lambda: repeated("a", 2_000_000),
        lambda: pa.nulls(2_000_000),
        lambda: one_list(pa.array(np.zeros(8_000_000, np.int8))),
        lambda: one_list(pa.StructArray.from_arrays([np.zeros(2_000_000, np.int8)], ["a"])),
        lambda: one_list(pa.ListArray.from_arrays(np.zeros(2_000_000, np.int32), pa.array([], pa.int8()))),
        lambda: repeated("a" * 10**6, 1000),
        lambda: one_list(pa.StructArray.from_arrays([repeated("user", 1000), repeated("a" * 10**6, 1000)], ["r", "c"])),
    ],
    ids=["rows", "nulls", "one long list", "mappings", "lists", "one long text", "one long text in messages"],
)
@pytest.mark.parametrize("store_schema", [False, True])
def test_a_small_parquet_file_that_expands_hugely_is_refused_unread(tmp_path, monkeypatch, column, store_schema):
    options = {"compression": "zstd", "store_schema": store_schema, "dictionary_pagesize_limit": 2**24}
    pq.write_table(pa.table({"prompt": column()}), tmp_path / "t.parquet", **options)
    monkeypatch.delattr(arrow_rows, "batch_rows")
    with pytest.raises(InputError, match="expands over the limit of 200 times"):
        read_tasks(tmp_path / "t.parquet")


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", None])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary(9000), pa.json_()], ids=str)
def test_parquet_texts_count_at_their_full_size_in_every_encoding(tmp_path, monkeypatch, encoding, kind):
    if kind == pa.binary(9000) and encoding == "DELTA_LENGTH_BYTE_ARRAY":
        pytest.skip("Parquet has no such encoding")
    table = pa.table({"text": pa.array([json.dumps("a" * 8998)] * 100, kind)})
    options = {"use_dictionary": False, "column_encoding": encoding} if encoding else {}
    pq.write_table(table, tmp_path / "t.parquet", compression="zstd", row_group_size=60, **options)
    monkeypatch.setattr(rows, "MAX_EXPANSION", 1)
    monkeypatch.setattr(rows, "EXPANSION_CHECK_BYTES", 1_000_000)
    assert len(read_tasks(tmp_path / "t.parquet")) == 100
    monkeypatch.setattr(rows, "EXPANSION_CHECK_BYTES", 800_000)
    with pytest.raises(InputError, match="expands over the limit"):
        read_tasks(tmp_path / "t.parquet")
