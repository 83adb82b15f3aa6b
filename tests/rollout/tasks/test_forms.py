import gzip
import json

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollout import RolloutError, read_tasks, rewards
from rollout.tasks.prompts import find_prompt
from tests.support.trajectories import completion

TASKS = [{"question": 'Say "hi",\nthen stop\u2028.', "answer": "007"}, {"question": "Zwölf?", "answer": "12"}]
JSONL = "".join(json.dumps(task, ensure_ascii=False) + "\n" for task in TASKS)
CSV = 'question,answer\n"Say ""hi"",\nthen stop\u2028.",007\nZwölf?,12\n'
SEMICOLONS = CSV.replace(",a", ";a").replace(",0", ";0").replace(",1", ";1")
CHAT = [{"role": "system", "content": "It's brief."}, {"role": "user", "content": "Zwölf?"}]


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
        ("t.csv", SEMICOLONS.encode()),
        ("t.csv", CSV.replace(",a", ", a").replace(",0", ", 0").replace(",1", ", 1").encode()),
        ("t.parquet", pandas.DataFrame(TASKS).to_parquet()),
        ("t.parquet", pandas.DataFrame(TASKS, index=["b", "a"]).rename(columns=str.title).to_parquet()),
        ("t.parquet", pandas.DataFrame(TASKS).set_index("question").astype("category").to_parquet()),
        ("t.jsonl", JSONL.replace("answer", "Answer").replace("{", "\ufeff{").encode()),
        ("t.jsonl", json.dumps(TASKS).encode()),
        ("t.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("t.CSV.GZ", gzip.compress(CSV.encode("utf-16"), mtime=0)),
        ("t.csv", CSV.replace("\n", "\r\n").encode()),
        ("t.csv", SEMICOLONS.replace(";", "\t").encode("utf-16")),
        ("t.tsv", SEMICOLONS.replace(";", "\t").encode()),
        ("t.csv", CSV.replace("question,answer", "Question ,ANSWER").encode()),
        ("t.csv", f"My tasks\n{CSV}".encode()),
        ("t.csv", f"My tasks,\n,\n{CSV}".encode()),
        ("t.csv", f"Tasks, of May, final\n\n{SEMICOLONS}".encode()),
        ("t.csv", f"Saved by,Ada\nRows,2\n{CSV}".encode()),
        ("t.csv", f"sep=|\n{SEMICOLONS.replace(';', '|')}".encode()),
        ("t.csv", CSV.replace("Zwölf", "\ufeffquestion,answer\nZwölf").encode()),
        ("t.csv", CSV.replace("r\n", "r,\n").replace("7\n", "7,\n").replace("2\n", "2,\n").encode()),
        ("t.csv", pandas.DataFrame(TASKS).to_csv().encode()),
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
        ("t.jsonl", b'{"prompt": "a"}\n' * 5000 + b'{"prompt": "\xe9"}', "line 5001: .*UTF-8"),
        ("t.jsonl", b'{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' is there twice"),
        ("t.jsonl", b'{"prompt": "a", "x": 1, "X": 2}', "line 1: two columns .*'x' and 'X'"),
        ("t.jsonl", b'{"messages": "[{\\"role\\": \\"us"}', "line 1: .*looks like chat messages"),
        ("t.json", b'{\n "data": []\n}', "line 1: an object spans several lines"),
        ("t.json", pandas.DataFrame(TASKS).to_json().encode(), 'line 1: a lone object.*orient="records"'),
        ("t.json", b'[{"prompt": "a"}, {"prompt": "b"}', "row 2: .*closing ]"),
        ("t.json", b'[{"prompt": "a"}, {"prompt": b}]', "row 2: not valid JSON near"),
        ("t.json", b'[{"prompt": "a"}, {"x": {"y": 1, "y": 2}}]', "row 2: .*'y' is there twice"),
        ("t.json", b" [ ] ", "no tasks"),
        ("t.json", b'[{"prompt": "a"}]\n[{"prompt": "b"}]', "row 1: more text follows"),
        ("t.csv", b"prompt,answer\n", "no tasks"),
        ("t.csv", b"prompt,Answer,answer\na,1,2\n", "line 1: two columns .*'Answer' and 'answer'"),
        ("t.csv", b"prompt\nHello, you\nBye, you\n", "line 2: 2 values.*quote values"),
        ("t.csv", b'prompt,answer\n\n"a\nb",1,2\n', "line 3: 3 values"),
        ("t.csv", b"My tasks,\ntext,gold\na,1\n", "line 2: column 2 holds 'gold', but has no name on line 1"),
        ("t.csv", b"a,b;c\n1,2;3\n", "line 1: the separator may be ',' or ';'"),
        ("t.csv", "prompt\na".encode("utf-16-le"), "line 1: .*UTF-8"),
        ("t.csv.gz", gzip.compress(CSV.encode())[:-12], "cannot read it"),
        ("t.parquet", pandas.DataFrame({"prompt": ["a"], "Prompt": ["b"]}).to_parquet(), "two columns"),
        ("t.jsnl", b"{}", "Did you mean '.jsonl'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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


@pytest.mark.parametrize(
    ("text", "tasks", "warns"),
    [
        ("My tasks\n\ntext,gold\na,1\n", [{"text": "a", "gold": "1"}], True),
        ("My tasks\n\nPrompt\na\n", [{"prompt": "a"}], True),
        (",text,kind\n0,a,question\n", [{"text": "a", "kind": "question"}], False),
        ("text\r\r\nquestion\r\r\nb\r\r\n", [{"text": "question"}, {"text": "b"}], False),
        ("prompt,a,b\nx,question,answer\n", [{"prompt": "x", "a": "question", "b": "answer"}], False),
        ("prompt\na;b\n", [{"prompt": "a;b"}], False),
    ],
)
def test_only_a_title_is_left_out_and_with_a_warning(tmp_path, caplog, text, tasks, warns):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_tasks(tmp_path / "t.csv") == tasks
    assert ("line 3 is the header" in caplog.text) == warns


@pytest.mark.parametrize("form", ["{}", "[{}]", " [ {} , ] "])
def test_json_values_read_as_python_writes_them(tmp_path, form):
    task = {"big": 10**400, "float": 0.1 + 0.2, "inf": float("inf"), "half an emoji": "\ud83d"}
    (tmp_path / "t.json").write_text(form.format(json.dumps(task | {"nan": float("nan")})))
    assert read_tasks(tmp_path / "t.json") == [task | {"nan": None}]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_stored_as_text_become_messages(tmp_path, spell):
    pandas.DataFrame({"Messages": [spell(CHAT)], "My Chat": [spell(CHAT)]}).to_csv(tmp_path / "t.csv")
    [task] = read_tasks(tmp_path / "t.csv")
    assert task["messages"] == find_prompt(task, "My Chat") == CHAT


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2, 3]",
        "[INST] Hi [/INST]",
        '[{"name": "Ada", "role": "admin"}]',
        json.dumps(CHAT) + " Is this valid JSON?",
        json.dumps(CHAT) + " Answer [yes/no]",
    ],
)
def test_text_that_starts_with_a_bracket_stays_text(tmp_path, text):
    (tmp_path / "t.jsonl").write_text(json.dumps({"prompt": text}))
    assert find_prompt(read_tasks(tmp_path / "t.jsonl")[0]) == text


def test_values_from_pandas_are_plain(tmp_path):
    columns = {"id": [0, 1], "answer": [12, np.nan], "p": np.float32([0.1, 2]), "v": [np.arange(2), np.arange(1)]}
    pandas.DataFrame(columns, index=pandas.RangeIndex(5, 7, name="Row")).to_parquet(tmp_path / "t.parquet")
    tasks = read_tasks(tmp_path / "t.parquet")
    assert json.loads(json.dumps(tasks)) == [
        {"id": 0, "answer": 12, "p": 0.1, "v": [0, 1], "row": 5},
        {"id": 1, "answer": None, "p": 2, "v": [0], "row": 6},
    ]
    assert [rewards.exact(tasks[0], completion(text=text)) for text in ("12", "12.0", "120")] == [1, 1, 0]


def test_nan_is_null_and_a_map_is_a_dict(tmp_path):
    scores = pa.array([[("a", float("nan"))]], pa.map_(pa.string(), pa.float64()))
    pq.write_table(pa.table({"x": [float("nan")], "scores": scores}), tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text('{"x": NaN, "scores": {"a": NaN}}')
    assert read_tasks([tmp_path / "t.parquet", tmp_path / "t.jsonl"]) == [{"x": None, "scores": {"a": None}}] * 2


def test_tools_and_their_calls_lose_the_nulls_that_parquet_adds(tmp_path):
    def task(argument):
        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {argument: 1}}}]}
        return {"messages": [*CHAT, call], "tools": [{"properties": {argument: "int"}}], "info": {"a": 1, "b": None}}

    pandas.DataFrame([task("x"), task("y")]).to_parquet(tmp_path / "t.parquet")
    assert read_tasks(tmp_path / "t.parquet") == [task("x"), task("y")]


def test_verls_ground_truth_is_the_answer(tmp_path):
    row = {"data_source": "gsm8k", "prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "72"}}
    pandas.DataFrame([row, {**row, "answer": "5"}]).to_parquet(tmp_path / "t.parquet")
    task, with_own_answer = read_tasks(tmp_path / "t.parquet")
    assert find_prompt(task) == CHAT
    assert rewards.exact(task, completion(text="72")) == rewards.last_number(task, completion(text="So 72.")) == 1
    assert with_own_answer["answer"] == "5"


@pytest.mark.parametrize(("answer", "message"), [(float("nan"), "is empty"), (["a", "b"], "needs one answer")])
def test_an_answer_that_no_reply_could_match_is_refused(answer, message):
    with pytest.raises(RolloutError, match=message):
        rewards.exact({"answer": answer}, completion(text="nan"))


def test_an_accent_matches_however_it_is_stored():
    assert rewards.exact({"answer": "cafe\u0301"}, completion(text="caf\u00e9")) == 1
