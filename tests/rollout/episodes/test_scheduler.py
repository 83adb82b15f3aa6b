"""The scheduler needs no client, agent or list of tasks. test_stream.py has its behaviour on a client."""

import math

from rollout.episodes.failure_budget import FailureBudget
from rollout.episodes.scheduler import Scheduler
from rollout.tasks.order import Assignment
from tests.support.trajectories import episode, row


class Endless:
    def __init__(self):
        self.issued, self.delivered, self.dropped = 0, 0, []

    def issue(self):
        self.issued += 1
        return self.issued

    def assignment(self, number):
        return Assignment(0, number, {"id": number})

    def deliver(self, number):
        self.delivered += 1

    def drop(self, number, reason):
        self.dropped.append((number, reason))


async def test_it_runs_any_source_with_any_runner():
    async def run_group(assignment, affinity):
        return [episode(row([5], [6]), task=assignment.task, error="failed" if assignment.task_id == 2 else None)]

    source, settings = Endless(), {"groups_per_step": 2, "max_staleness": 0, "max_refills": 0, "max_groups": math.inf}
    scheduler = Scheduler(source, run_group, lambda: 0, FailureBudget(0.5, None), **settings)
    steps = [[group[0].task["id"] for group in await scheduler.next_step()] for _ in range(2)]
    assert (steps, source.delivered, source.dropped) == ([[1, 3], [4, 5]], 4, [(2, "failed")])
