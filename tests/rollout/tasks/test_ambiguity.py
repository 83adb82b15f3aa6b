"""Files that can be read in two ways, of which one would silently train on other tasks."""

import pytest

from rollout import RolloutError, read_tasks


@pytest.mark.parametrize("names", [("math", "test"), ("train", "held-out")])
def test_a_folder_with_held_out_tasks_is_not_joined(tmp_path, names):
    for name in names:
        (tmp_path / f"{name}.jsonl").write_text('{"prompt": "one"}')
    with pytest.raises(RolloutError, match="several splits"):
        read_tasks(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "input,target\nfoo,1\nbar,2\nQuestion,Answer\nbaz,3\n", "line 4: this may be the header"),
        ("a.tsv", 'prompt\tanswer\n"Hi\t1\nIs it 5"\t2\n', "line 2: a quote seems to take in"),
    ],
)
def test_rows_are_not_swallowed(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(RolloutError, match=message):
        read_tasks(tmp_path / name)


@pytest.mark.parametrize(("template", "warns"), [(r"{a}\nQuestion", True), (r"{a} \neq 1", False)])
def test_a_line_break_that_a_shell_left_as_two_characters_gets_a_warning(tmp_path, caplog, template, warns):
    (tmp_path / "a.jsonl").write_text('{"a": "one"}')
    read_tasks(tmp_path / "a.jsonl", template=template)
    assert ("not a line break" in caplog.text) == warns
