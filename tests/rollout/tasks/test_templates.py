import json

import pytest

from rollout import read_tasks
from rollout.errors import InputError

ROW = {
    "Question": "Why {answer}?",
    "answer": "007",
    "choices": ["é", 2],
    "Hint (en)": "",
    "note": None,
    "messages": [{"role": "user", "content": "a"}],
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "t.jsonl").write_text("\n" + json.dumps(ROW))
    return tmp_path / "t.jsonl"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("Q: {question}\nA: { Answer }", "Q: Why {answer}?\nA: 007"),
        ("{choices}{Hint (en)}", '["é", 2]'),
        (r"{answer} \boxed{} \boxed{{}} \frac{a}{b} x^{2} }{", r"007 \boxed{} \boxed{} \frac{a}{b} x^{2} }{"),
        (r"\boxed{{answer}} \boxed{{{answer}}} {{n}}", r"\boxed{answer} \boxed{007} {n}"),
        ('{"a": {"b": {answer}}} {x, y} {x: 1}', '{"a": {"b": 007}} {x, y} {x: 1}'),
    ],
)
def test_a_template_sets_the_prompt_before_the_check(file, template, prompt):
    seen = []
    [task] = read_tasks(file, template=template, check=lambda task: seen.append(task["prompt"]))
    assert seen == [task["prompt"]] == [prompt]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{answer} {qestion}", "Did you mean 'question'"),
        ("{note}", "'note' is null"),
        ("{messages}", "holds chat messages"),
        ("{answer} {question.upper}", "is no field"),
        ("{answer} {choices[0]}", "is no field"),
        ("{answer} {question!r}", "is no field"),
        ("{{ question }}", "uses no field"),
        (r"{question} Use \boxed{answer}.", "may be text or the field; write {{answer}} .* or {{{answer}}}"),
    ],
)
def test_a_template_that_does_not_fit_is_refused_and_never_skipped(file, template, message):
    with pytest.raises(InputError, match=rf"^\S+t\.jsonl, line 2: .*{message}"):
        read_tasks(file, template=template, skip=[InputError])


def test_a_templates_fields_mark_the_header(tmp_path):
    (tmp_path / "t.csv").write_text("My tasks,\nContext,Query\na,b\n")
    assert read_tasks(tmp_path / "t.csv", template="{context} {query}")[0]["prompt"] == "a b"
