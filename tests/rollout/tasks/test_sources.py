import json
import sys

import pytest

from rollout import read_tasks
from rollout.errors import ContextFullError, InputError
from rollout.tasks.formats.hub import is_dataset_name


def save(path, *prompts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"Prompt": prompt}) + "\n" for prompt in prompts))
    return path


def prompts(source, **options):
    return [task["prompt"] for task in read_tasks(source, **options)]


def test_folders_patterns_and_lists_are_read_in_order(tmp_path):
    for name in ("part-10.jsonl", "part-2.jsonl", "._part-2.jsonl", "notes.md", "deep/x[1].jsonl"):
        save(tmp_path / name, name)
    assert prompts(tmp_path) == prompts(f"{tmp_path}/*") == ["part-2.jsonl", "part-10.jsonl"]
    assert prompts([f"{tmp_path}/**/*0.jsonl", tmp_path / "deep/x[1].jsonl"]) == ["part-10.jsonl", "deep/x[1].jsonl"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("splits", r"several splits \(test, train\)"),
        ("", "no task file is directly in"),
        ("*.csv", "no task file matches"),
    ],
)
def test_a_folder_or_pattern_that_does_not_name_one_set_is_refused(tmp_path, name, message):
    save(tmp_path / "splits/train-0.jsonl", "a")
    save(tmp_path / "splits/test-0.jsonl", "b")
    with pytest.raises(InputError, match=message):
        read_tasks(tmp_path / name)


def fits(task):
    if task["prompt"] == "long":
        raise ContextFullError("too long")
    if task["prompt"] == "bad":
        raise InputError("unusable")


def test_skipped_rows_are_named_and_then_counted(tmp_path, caplog):
    path = save(tmp_path / "t.jsonl", "a", *["long"] * 30, "b")
    assert prompts(path, check=fits, skip=(ContextFullError,)) == ["a", "b"]
    named = [f"skipped {path}, line {line}: too long" for line in range(2, 12)]
    assert caplog.messages == [*named, "skipped 30 of 32 tasks"]


@pytest.mark.parametrize(
    ("rows", "message"), [(["long", "bad"], "line 2: unusable"), (["long"] * 2, "no task is left.*line 2: too long")]
)
def test_skipping_hides_neither_other_errors_nor_an_empty_result(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read_tasks(save(tmp_path / "t.jsonl", *rows), check=fits, skip=(ContextFullError,))


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    library = pytest.importorskip("datasets")
    # Both libraries read their environment once, and another test may have imported them.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    return library


def test_a_dataset_by_name_config_and_split(tmp_path, datasets):
    chats = [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b", "name": "n"}]]
    save(tmp_path / "set/easy/train.jsonl", "a", "b")
    save(tmp_path / "set/easy/test.jsonl", "c")
    save(tmp_path / "set/chat/train.jsonl", *chats)
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in ("easy", "chat"))
    (tmp_path / "set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    name = f"hf:{tmp_path}/set"
    assert is_dataset_name(name) and not is_dataset_name("hf/train.jsonl")
    assert prompts([f"{name}:easy@test", f"{name}:easy@train[:1]", f"{name}:chat"]) == ["c", "a", *chats]
    for ending, message in {
        "": "chat",
        ":easy": "splits train, test; name one, as in .*:easy@train",
        ":easy@tran": "tran.*train",
        "@": "name a dataset as",
    }.items():
        with pytest.raises(InputError, match=f"^{name}{ending}: .*{message}"):
            read_tasks(name + ending)


def test_a_saved_dataset_is_not_taken_for_a_folder_of_task_files(tmp_path, datasets):
    shuffled = datasets.Dataset.from_dict({"prompt": ["a", "b"]}).select([1, 0])
    datasets.DatasetDict({"train": shuffled}).save_to_disk(tmp_path / "set")
    assert prompts([f"hf:{tmp_path}/set@train", f"hf:{tmp_path}/set/train"]) == ["b", "a"] * 2
    with pytest.raises(InputError, match="name it as hf:"):
        read_tasks(tmp_path / "set/train")


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"hf:some/name: .*pip install datasets"):
        read_tasks("hf:some/name")
