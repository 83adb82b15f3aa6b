import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout import RolloutError, load_reward, rewards
from tests.support.trajectories import completion


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or maybe 8", "7", 0),
        ("It costs $1,250.", "First 2 * 625.\n#### 1,250", 1),
        ("So 625", "First 2 * 625.\n#### 1,250", 0),
        ("1,2,345", 345, 0),
        ("18.00", 18, 1),
        ("0.5", "1/2", 1),
        ("It is .5", 0.5, 1),
        ("0.00001", 1e-5, 1),
        ("It is -3", "-3", 1),
        ("It is -3", "3", 0),
        ("9-3", "3", 1),
        ("\\boxed{42}", "42", 1),
        (r"\boxed{70{,}000}", "70000", 1),
        (r"\boxed{1,\!000}", "1000", 1),
        (r"-\$5", "-5", 1),
        (r"-\dfrac{1}{2}", "-0.5", 1),
        (r"\frac{1}{2}", "2", 0),
        ("It is 3e-5", "3e-5", 1),
        ("It is 3e-5", "5", 0),
        (r"4.5 \times 10^{33}", 4.5e33, 1),
        (r"4.5 \times 10^{33}", "33", 0),
        ("2^{10}", "1024", 1),
        ("1e999999999", "1", 0),
        (r"1\frac{1}{2}", "1.5", 1),
        ("1/2.5", "0.4", 1),
        ("12 cm^2", "12", 1),
        (r"90^\circ", "90", 1),
        (r"2\sqrt{3}", "3", 0),
        (r"\frac{\pi}{3}", "3", 0),
        ("4π", "4", 0),
        ("x^2", "2", 0),
        ("52_8", "8", 0),
        ("7, or maybe 8", "8", 0),
        ("0.5 or 1/2", "0.5", 1),
        ("Take 7 or walk. That leaves 8", "8", 1),
        ("It is not 8", "8", 0),
        ("no idea", "0", 0),
        ("5/0", "5", 0),
        pytest.param("1" * 5000, "1", 0, id="endless digits"),
    ],
)
def test_last_number(text, answer, score):
    assert rewards.last_number({"answer": answer}, completion(text=text)) == score


@pytest.mark.parametrize("task", [{}, {"answer": None}, {"answer": "x + 1"}, {"answer": "3 or 4"}])
def test_last_number_refuses_a_task_without_a_number(task):
    with pytest.raises(RolloutError, match="answer"):
        rewards.last_number(task, completion(text="1"))


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("The answer is 1,250.", "First 2 * 625.\n#### 1,250", 1),
        ("The answer is 1251.", "#### 1,250", 0),
        (r"So \boxed{\frac{\sqrt{2}}{2}}, in 3 steps", r"\frac{1}{\sqrt{2}}", 1),
        (r"$\boxed{(x+1)^2}$", "$x^2 + 2x + 1$", 1),
        (r"\boxed{x^2}", "x^3", 0),
        ("It is 0.00001", 1e-5, 1),
        ("18 dollars", "$18", 1),
        (r"\boxed{\frac{", "1", 0),
        ("", "0", 0),
    ],
)
def test_math_compares_expressions_from_any_thread(text, answer, score):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(rewards.math, {"answer": answer}, completion(text=text)).result() == score


@pytest.mark.parametrize(
    ("name", "text", "score"),
    [
        ("exact", " 007\n", 1),
        ("exact", "7", 0),
        ("regex=<a>(.*?)</a>", "<a>1</a> or <a> 007 </a>", 1),
        ("regex=<a>(.*?)</a>", "<a>007</a> or <a>1</a>", 0),
        ("regex=<a>(.*?)</a>", "007", 0),
        (r"regex=^Answer: \w", "Answer: no", 1),
    ],
)
def test_exact_and_regex_match(name, text, score):
    assert load_reward(name)({"answer": "007"}, completion(text=text)) == score


@pytest.mark.parametrize("name", ["math", "last_number", "exact", r"regex=(\d+)", "regex=7"])
def test_every_reward_grades_the_answer_and_not_the_reasoning(name):
    replies = ["<think>It is 6.</think>7", "<think>It is 7.</think>No idea", "<think>It is 7", "<think>7</think>"]
    assert [load_reward(name)({"answer": "7"}, completion(text=text)) for text in replies] == [1, 0, 0, 0]


def test_a_thought_without_an_answer_scores_0_even_where_the_pattern_allows_it():
    assert [rewards.regex(".*")({}, completion(text=text)) for text in ("a", " ", "<think>a")] == [1, 1, 0]


def test_exact_takes_a_small_float_in_either_spelling():
    replies = ("1e-05", "0.00001", "0.0001")
    assert [rewards.exact({"answer": 1e-5}, completion(text=text)) for text in replies] == [1, 1, 0]


def test_math_without_its_library_is_refused_before_any_episode(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    for name_it in (lambda: rewards.math, lambda: load_reward("math")):
        with pytest.raises(RolloutError, match="the math reward needs math_verify: run pip install math-verify"):
            name_it()
    assert load_reward("exact") is rewards.exact and not hasattr(rewards, "maths")


def test_a_pattern_for_the_form_of_the_reasoning_sees_it():
    reply = completion(text="<think>17</think>42")
    assert [rewards.regex(pattern)({}, reply) for pattern in ("^<think>.+</think>42", "17")] == [1, 0]
