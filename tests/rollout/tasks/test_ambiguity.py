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


@pytest.mark.parametrize(
    ("text", "prompts", "warning"),
    [
        ("prompt,answer\na,1\nb,2\nTotal,3\n", "a b", "line 4 is left out"),
        ("prompt;answer\na;1\n;\nGesamt:;1.234,50 €\nAverage;=AVERAGE(B2)\n", "a", "line 5 is left out"),
        (",prompt,answer\n0,a,1\nGrand Total,,1\n", "a", "line 3 is left out"),
        ("id,prompt,answer\n1,a,x\n,TOTAL,\n", "a", "line 3 is left out"),
        ("prompt,answer\na,1\nTotal,1 task\n", "a Total", "line 3 looks like a total, but is read as a task"),
        ("prompt,answer\na,1\nSubtotal,1\nb,2\n", "a Subtotal b", "line 3 looks like a total, but is read"),
        ("prompt,answer\na,1\nTotal of 2 and 3?,5\n", "a Total of 2 and 3?", None),
        ("prompt,answer\na,1\nWhat is a sum?,Total\n", "a What is a sum?", None),
        ("prompt,answer\n1+1,sum\n2*3,mean\n", "1+1 2*3", None),
        ("prompt,a,b\nsum,1,2\nmax,1,2\nsum,2,3\nmean,2,3\n", "sum max sum mean", "line 5 looks like a total"),
    ],
)
def test_a_total_never_becomes_a_task_or_goes_without_a_word(tmp_path, caplog, text, prompts, warning):
    (tmp_path / "a.csv").write_text(text)
    assert " ".join(task["prompt"] for task in read_tasks(tmp_path / "a.csv")) == prompts
    assert warning in caplog.text if warning else not caplog.text
