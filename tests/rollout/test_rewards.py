import pytest

from rollout import RolloutError, rewards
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
        ("no idea", "0", 0),
        ("5/0", "5", 0),
        pytest.param("1" * 5000, "1", 0, id="endless digits"),
    ],
)
def test_math_compares_the_last_number(text, answer, score):
    assert rewards.math({"answer": answer}, completion(text=text)) == score


@pytest.mark.parametrize("task", [{}, {"answer": None}, {"answer": "x + 1"}, {"answer": "3 or 4"}])
def test_math_refuses_a_task_without_a_number(task):
    with pytest.raises(RolloutError, match="answer"):
        rewards.math(task, completion(text="1"))
