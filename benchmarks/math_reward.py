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
    replies = [completion(text=f"{steps}The answer is {number}.") for steps, _, number in parts]
    off_by_one = [{"answer": int(number.replace(",", "")) + 1} for _, _, number in parts]
    with ThreadPoolExecutor(2) as threads:
        for name, cases, target in (("right", tasks, "at least 99.5%"), ("wrong", off_by_one, "at most 0.5%")):
            accepted = int(sum(threads.map(rewards.math, cases, replies)))
            print(f"{name} answers: {accepted} of {len(cases)} accepted, {accepted / len(cases):.2%}; target {target}")


if __name__ == "__main__":
    main()
