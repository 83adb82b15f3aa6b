import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from rollout import RolloutError, collect, load_reward, rewards, single_turn
from tests.support.servers import is_alive, wait_for
from tests.support.trajectories import completion


async def test_endless_graders_and_one_that_exits_do_not_stop_the_others(client):
    def grade(task, completion):
        while task["kind"] == "endless":
            pass
        if task["kind"] == "exits":
            os._exit(3)
        # Only a main thread may do this.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        return os.getpid()

    kinds = ["endless"] * 3 + ["exits"] + ["normal"] * 10
    agent = single_turn(rewards.isolated(grade, timeout=1, workers=2))
    episodes = [group[0] for group in await collect(client, agent, [{"prompt": "one", "kind": kind} for kind in kinds])]
    assert [episode.status for episode in episodes] == ["failed"] * 4 + ["ok"] * 10
    assert all("in grade" in episode.error and "timeout of 1 s" in episode.error for episode in episodes[:3])
    assert "ended its process, with code 3" in episodes[3].error
    assert len({pid for episode in episodes[4:] if psutil.pid_exists(pid := int(episode.reward))}) <= 2


def test_an_error_comes_with_its_traceback_and_keeps_the_worker():
    grade = rewards.isolated(lambda task, completion: print("noise") or (task["answer"] and os.getpid()), workers=1)
    first = grade({"answer": 1}, completion())
    with pytest.raises(RolloutError, match=r"(?s)in <lambda>.*KeyError: 'answer'"):
        grade({}, completion())
    assert grade({"answer": 1}, completion()) == first


def test_what_cannot_be_sent_to_a_worker_is_named():
    lock = threading.Lock()
    with pytest.raises(RolloutError, match="cannot be sent to a process"):
        rewards.isolated(lambda task, completion: lock.locked())({}, completion())


def test_an_async_reward_from_a_file_can_use_math(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from rollout import rewards\nasync def score(task, reply):\n    return 2 * rewards.math(task, reply)\n"
    )
    grade = rewards.isolated(load_reward(f"{tmp_path}/mine.py:score"), timeout=60)
    assert grade({"answer": "1/2"}, completion(text="It is 0.5")) == 2


def test_an_adapted_grader_from_a_file_gets_a_main_thread(tmp_path):
    (tmp_path / "their_grader.py").write_text(
        "import functools, threading\n"
        "@functools.lru_cache\n"
        "def on_main_thread(): return threading.current_thread() is threading.main_thread()\n"
        "def score(solution_str, ground_truth): return on_main_thread()\n"
    )
    grade = rewards.isolated(load_reward(f"verl={tmp_path}/their_grader.py:score"))
    assert grade({"answer": "1"}, completion()) is True


def test_a_function_typed_into_an_interpreter_works_and_no_worker_outlives_it():
    script = (
        "import os, subprocess; from rollout import rewards\n"
        "offset = 1\n"
        "def grade(task, _):\n"
        "    child = subprocess.Popen(['sleep', '1000']); print(os.getpid() + offset, flush=True); child.wait()\n"
        "rewards.isolated(grade, timeout=1000)({}, None)\n"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as notebook:
        worker = psutil.Process(int(notebook.stdout.readline()) - 1)
        (child,) = worker.children()
        notebook.kill()
    wait_for(lambda: not is_alive(worker) and not is_alive(child), 30)


def test_a_worker_outlasts_the_sigterm_that_its_whole_job_gets():
    grade = rewards.isolated(lambda task, completion: os.kill(os.getpid(), signal.SIGTERM) or 1, timeout=60)
    assert grade({}, None) == 1
