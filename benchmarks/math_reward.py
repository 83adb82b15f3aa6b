"""How often the `math` reward accepts GSM8K's own solutions: against their answers, and against those plus 1."""

import argparse
from concurrent.futures import ThreadPoolExecutor

from rollout import read_tasks, rewards
from tests.support.trajectories import completion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", help="GSM8K's test.jsonl")
    tasks = read_tasks(parser.parse_args().gsm8k)
    parts = [task["answer"].rpartition("#### ") for task in tasks]
    off_by_one = [{"answer": int(number.replace(",", "")) + 1} for _, _, number in parts]
    forms = {
        "as published": [task["answer"] for task in tasks],
        "as a sentence": [f"{steps}The answer is {number}." for steps, _, number in parts],
        "in a box": [rf"{steps}So it is $\boxed{{{number}}}$." for steps, _, number in parts],
    }
    with ThreadPoolExecutor(2) as threads:
        for form, texts in forms.items():
            replies = [completion(text=text) for text in texts]
            right, wrong = (int(sum(threads.map(rewards.math, cases, replies))) for cases in (tasks, off_by_one))
            print(f"{form}: of {len(tasks)}, {right} accepted against the answer, and {wrong} against that plus 1")


if __name__ == "__main__":
    main()
