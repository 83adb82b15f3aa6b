"""Continuous batching: at every step, waiting requests join the running ones and finished ones leave.

One thread owns the model and all of this state. Other threads reach it through `Scheduler.call`.
"""

import logging
import math
import queue
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from torch import Tensor

from engine_launcher.embedded.job import Job
from engine_launcher.embedded.runner import Runner
from engine_launcher.embedded.sampler import sample
from rollout.errors import EngineError

T = TypeVar("T")
# After this many new prompt tokens, running requests get a step before more are admitted.
PROMPT_TOKENS_PER_STEP = 4096

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, runner: Runner, max_batch: int, max_batch_tokens: int) -> None:
        self.runner = runner
        self.label = "default"
        self.paused = False
        self.generated_tokens = 0
        self._max_batch = max_batch
        self._max_batch_tokens = max_batch_tokens
        self._waiting: deque[Job] = deque()
        # A job's index here is its slot in the runner's batch cache.
        self._running: list[Job] = []
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Runs `function` in the scheduler's thread, between two steps."""
        future: Future[T] = Future()
        self._calls.put((function, future))
        return future

    def run_forever(self) -> None:
        while True:
            # Only the calls that are here now, or a stream of them would leave no turn for generation.
            for _ in range(self._calls.qsize() if self.has_work else 1):
                function, future = self._calls.get()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except Exception as error:
                        future.set_exception(error)
            if self.has_work:
                self.step()

    @property
    def has_work(self) -> bool:
        return bool(self._running or (self._waiting and not self.paused))

    @property
    def load(self) -> int:
        return len(self._running) + len(self._waiting)

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def abort(self, jobs: Collection[Job]) -> None:
        for job in jobs:
            job.abort()
        self._waiting = deque(job for job in self._waiting if not job.finished)
        self._drop_finished()

    def abort_by_id(self, request_ids: Collection[str]) -> None:
        self.abort([job for job in [*self._running, *self._waiting] if job.request_id in request_ids])

    def pause(self, mode: str) -> None:
        """Running jobs are aborted, finished ("wait"), or computed anew after the pause ("keep")."""
        self.paused = True
        if mode == "abort":
            self.abort([*self._running, *self._waiting])
        elif mode == "keep":
            self._waiting.extendleft(reversed(self._running))
            self._running = []
        while self._running:
            self.step()

    def resume(self) -> None:
        """An engine that sleeps stays paused."""
        self.paused = self.runner.is_asleep

    def sleep(self) -> None:
        self.pause("abort")
        self.runner.sleep()

    def wake(self) -> None:
        self.runner.wake()
        self.resume()

    def reset_prefix_cache(self) -> bool:
        if not self._running:
            self.runner.forget_prompts()
        return not self._running

    def step(self) -> None:
        """Gives every running job one token, and the first one to each job that there is room for."""
        joining = self._admit()
        jobs = [*self._running, *joining]
        try:
            logits = self._next_logits(joining)
            tokens, logprobs = sample(logits, [job.sampling for job in jobs], [job.uniforms() for job in jobs])
            self.generated_tokens += len(jobs)
            for job, token, logprob in zip(self._running, tokens, logprobs, strict=True):
                if math.isfinite(logprob):
                    job.append(token, logprob, self.label)
                else:
                    job.fail(EngineError("the model's logits are not finite: its weights may have diverged"))
        except Exception as error:
            log.exception("A step failed, and its %d requests with it", len(jobs))
            for job in jobs:
                job.fail(error)
            self._running = []
        self._drop_finished()

    def _admit(self) -> list[Job]:
        joining: list[Job] = []
        longest = max((job.max_length for job in self._running), default=0)
        new_tokens = 0
        while self._waiting and not self.paused and new_tokens < PROMPT_TOKENS_PER_STEP:
            job, count = self._waiting[0], len(self._running) + len(joining) + 1
            longest = max(longest, job.max_length)
            # Every slot is as long as the longest job, and one job is always let in.
            if count > 1 and (count > self._max_batch or count * longest > self._max_batch_tokens):
                break
            if not any(job.prompt == other.prompt for other in joining):
                new_tokens += job.length
            joining.append(self._waiting.popleft())
        return joining

    def _next_logits(self, joining: list[Job]) -> Tensor:
        """One row for each running job and then for each joining one, which it adds to the running."""
        runner, running = self.runner, self._running
        runner.batch.fit(len(running) + len(joining), max(job.length for job in [*running, *joining]))
        logits = []
        if running:
            logits.append(runner.step([job.token_ids[-1] for job in running], [job.length - 1 for job in running]))
        for job in joining:
            prompt = runner.compute_prompt(job.prompt + job.token_ids)
            runner.batch.fill(len(running), prompt.cache)
            running.append(job)
            logits.append(prompt.next_logits[None])
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _drop_finished(self) -> None:
        running = self._running
        for slot in reversed(range(len(running))):
            if running[slot].finished:
                last = running.pop()
                if slot < len(running):
                    running[slot] = last
                    self.runner.batch.move(len(running), slot)
        if not running:
            self.runner.batch.release()
