"""On-policy distillation: a teacher scores the tokens that the student sampled."""

import asyncio
import dataclasses

import numpy as np

from rollout.blocking import BlockingClient
from rollout.client import Client
from rollout.errors import require
from rollout.records import Row, Task
from rollout.rewards.values import Score
from rollout.session import Agent, Session
from rollout.threads import off_loop


def with_teacher(agent: Agent, teacher: Client | BlockingClient) -> Agent:
    """`agent`, whose rows also get `teacher_logprobs`, at temperature 1. Both models need the same tokenizer."""
    require(isinstance(teacher, Client | BlockingClient), "teacher must be a Client or a BlockingClient")
    client = teacher if isinstance(teacher, Client) else teacher._client
    compared = False

    async def scored(row: Row) -> Row:
        start = row.version_spans[0].start
        scoring = client.score(row.token_ids, start=start)
        if isinstance(teacher, BlockingClient) and teacher._loop:
            scores = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(scoring, teacher._loop))
        else:
            scores = await scoring
        logprobs = np.concatenate([np.full(start, np.nan, np.float32), scores.logprobs])
        return dataclasses.replace(row, teacher_logprobs=np.where(row.loss_mask, logprobs, np.float32("nan")))

    async def taught(session: Session, task: Task) -> Score | None:
        nonlocal compared
        client._require_open()
        if not compared:
            await off_loop(_require_same_tokens, session._client, client)
            compared = True
        try:
            return await agent(session, task)
        finally:
            # Also for an episode that outgrew its context, which may still be trained on.
            if not (task_now := asyncio.current_task()) or not task_now.cancelling():
                session._rows[:] = [await scored(row) for row in session.rows]

    return taught


def _require_same_tokens(student: Client, teacher: Client) -> None:
    ours, theirs = (client._model.tokenizer.get_vocab() for client in (student, teacher))
    require(
        ours.items() <= theirs.items(),
        f"{teacher._model.name} has another tokenizer than {student._model.name}, so it cannot score its ids",
    )
