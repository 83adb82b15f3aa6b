"""Time and peak memory of `read_tasks` for a file, and for one with ten times as many rows."""

import argparse
import csv
import json
import multiprocessing
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.report import print_machine, print_ratio, spread
from rollout import read_tasks
from rollout.tasks.prompts import find_prompt

QUESTION = "A shop sold {} clips in April, and half as many in May. " + "How many clips did it sell in all? " * 4


def write(path: Path, count: int) -> None:
    tasks = ({"id": f"task-{n}", "question": QUESTION.format(2 * n), "answer": str(3 * n)} for n in range(count))
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(tasks)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "question", "answer"])
            writer.writeheader()
            writer.writerows(tasks)
        elif path.suffix == ".json":
            file.write(json.dumps(list(tasks)))
        else:
            file.writelines(json.dumps(task) + "\n" for task in tasks)


def peak_megabytes() -> float:
    """Linux only. `getrusage` would count the parent's peak too."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(path: Path, count: int) -> tuple[float, float]:
    before, start = peak_megabytes(), time.process_time()
    tasks = read_tasks(path, check=find_prompt)
    seconds = time.process_time() - start
    assert len(tasks) == count
    return seconds, peak_megabytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller file")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "csv", "parquet"])
    options = parser.parse_args()
    print_machine()
    # A fresh process for each call, so that each peak is its own.
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for ending in options.formats:
            files = [(Path(folder, f"{count}.{ending}"), count) for count in (options.rows, 10 * options.rows)]
            for file in files:
                pool.apply(write, file)
            rounds = [[pool.apply(measure, file) for file in files] for _ in range(options.rounds)]
            times, peaks = ([[pair[size][kind] for pair in rounds] for size in (0, 1)] for kind in (0, 1))
            for (path, count), seconds, megabytes in zip(files, times, peaks, strict=True):
                print(
                    f"{ending}, {count:,} rows, {path.stat().st_size / 1e6:.0f} MB: "
                    f"{spread(seconds)} CPU seconds, {spread(megabytes, 0)} MB more at the peak"
                )
                path.unlink()
            print_ratio(f"{ending} time", times[1], times[0], "about 10 or less")
            print_ratio(f"{ending} memory", peaks[1], peaks[0], "about 10 or less")


if __name__ == "__main__":
    main()
