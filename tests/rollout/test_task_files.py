import json

import pandas
import pytest

from rollout import RolloutError, read_tasks
from rollout.tasks import find_prompt

TASKS = [{"question": 'Say "hi",\nthen stop\u2028.', "answer": "007"}, {"question": "Zwölf?", "answer": "12"}]
JSONL = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
CSV = 'question,answer\n"Say ""hi"",\nthen stop\u2028.",007\nZwölf?,12\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jsonl", JSONL.encode()),
        ("t.jsonl", ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode()),
        ("t.jsonl", JSONL.encode("utf-16")),
        ("t.json", JSONL.encode()),
        ("t.json", json.dumps(TASKS, indent=2).encode()),
        ("t.csv", CSV.encode()),
        ("T.CSV", ("\ufeff" + CSV + ",\n\n").encode()),
        ("t.csv", CSV.replace(",a", ";a").replace(",0", ";0").replace(",1", ";1").encode()),
        ("t.csv", CSV.replace(",a", ", a").replace(",0", ", 0").replace(",1", ", 1").encode()),
        ("t.parquet", pandas.DataFrame(TASKS).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_same_tasks(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_tasks(tmp_path / name) == TASKS


def test_messages_from_parquet_lose_the_nulls_that_it_adds(tmp_path):
    prompts = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "n"}]]
    frame = pandas.DataFrame({"prompt": prompts})
    frame.to_parquet(tmp_path / "t.parquet")
    assert [find_prompt(task) for task in read_tasks(tmp_path / "t.parquet")] == prompts
    assert [find_prompt(task) for task in pandas.read_parquet(tmp_path / "t.parquet").to_dict("records")] == prompts


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.jsonl", b"", "no tasks"),
        ("t.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        ("t.jsonl", b'{"prompt": "a"}\n"b"\n', "line 2: a task is an object"),
        ("t.jsonl", b'{"prompt": "a"}\n{"text": "b"}\n', "line 2: no prompt.*one of: text"),
        ("t.jsonl", b'{"prompt": 5}', "line 1: field 'prompt' must be text"),
        ("t.jsonl", b'{"messages": [{"content": "a"}]}', "line 1: field 'messages': message 0"),
        ("t.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}', "line 2: .*UTF-8"),
        ("t.json", b'[{"prompt": "a"}, {"prompt": " "}]', "row 2: field 'prompt' is empty"),
        ("t.csv", b"prompt,answer\na,1\nb,2,3\n", "line 3: 3 values"),
        ("t.csv", b"prompt,prompt\na,b\n", "two columns are named 'prompt'"),
        ("t.csv", b'prompt\n"a\n', "not valid CSV"),
        ("t.parquet", b"text", "not a readable Parquet"),
        ("t.jsnl", b"{}", "Did you mean '.jsonl'"),
    ],
)
def test_a_bad_file_gets_one_line_with_its_place(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(RolloutError, match=f"{name}.*{message}") as raised:
        read_tasks(tmp_path / name, check=find_prompt)
    assert "\n" not in str(raised.value)


def test_a_misspelt_file_or_field_gets_the_nearest_name(tmp_path):
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(RolloutError, match=r"Did you mean 'train\.jsonl'"):
        read_tasks(tmp_path / "trian.jsonl")
    with pytest.raises(RolloutError, match="Did you mean 'query'"):
        find_prompt({"query": "a"}, "qeury")
