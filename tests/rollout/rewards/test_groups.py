import asyncio
import functools
import itertools

import pytest

from rollout import Conversation, Stream, collect, rewards, single_turn
from tests.support.trajectories import completion

TASK = {"prompt": "one", "answer": "text"}


async def test_a_group_reward_is_called_once_with_the_episodes_that_did_not_fail(client):
    sizes, samples = [], itertools.count()

    @rewards.per_group
    def rank(task, completions):
        sizes.append(len(completions))
        return [{"rank": index} for index in range(len(completions))]

    async def agent(session, task):
        sample = next(samples)
        completion = await session.generate([5])
        await asyncio.sleep(0.01 * (4 - sample))
        assert sample != 1
        return await session.score(rank, task, completion)

    (group,) = await collect(client, agent, [TASK], group_size=4)
    assert [episode.reward for episode in group] == [0, None, 1, 2] and sizes == [3]


def sized(offset, task, completions):
    return [offset + len(completions)] * len(completions)


def closure(offset):
    return rewards.per_group(lambda task, completions: sized(offset, task, completions))


class Judge:
    def __init__(self, offset):
        self.offset = offset

    def __call__(self, task, completions):
        return sized(self.offset, task, completions)


SHARED = {10: closure(10), 20: rewards.per_group(lambda *arguments: sized(20, *arguments))}


@pytest.mark.parametrize(
    "reward_for",
    [
        SHARED.get,
        closure,
        lambda offset: rewards.per_group(functools.partial(sized, offset)),
        lambda offset: rewards.per_group(Judge(offset)),
        lambda offset: rewards.from_trl(lambda completions: sized(offset, None, completions)),
    ],
    ids=["shared", "closure", "partial", "object", "trl"],
)
async def test_each_group_reward_grades_the_episodes_that_wait_on_it(client, reward_for):
    offsets = iter([10, 20, 10, 10, 20])

    async def agent(session, task):
        reward = reward_for(next(offsets))
        return await session.score(reward, task, await session.generate([5]))

    (group,) = await collect(client, agent, [TASK], group_size=5)
    assert [episode.reward for episode in group] == [13, 22, 13, 13, 22]


async def test_a_group_reward_that_fails_spares_the_episodes_of_another(client):
    chosen = iter([SHARED[10], rewards.per_group(lambda *_: 1 / 0)])
    (group,) = await collect(
        client, lambda session, task: session.score(next(chosen), task, None), [TASK], group_size=2
    )
    assert group[0].reward == 11 and "ZeroDivisionError" in group[1].error


async def test_a_group_reward_that_differs_in_every_episode_is_warned_about(client, caplog):
    async def agent(session, task):
        return await session.score(rewards.per_group(lambda _, seen: [len(seen) + len(session.rows)]), task, None)

    (group,) = await collect(client, agent, [TASK], group_size=2)
    assert [episode.reward for episode in group] == [1, 1] and "make the reward once" in caplog.text


async def test_one_stuck_episode_does_not_time_out_those_that_wait_for_it(client):
    samples, one_each = itertools.count(), rewards.per_group(lambda task, completions: [1] * len(completions))

    async def agent(session, task):
        await asyncio.sleep(1000 * (next(samples) == 2))
        return await session.score(one_each, task, None)

    (group,) = await collect(client, agent, [TASK], group_size=3, episode_timeout=0.2)
    assert [(episode.reward, episode.stop_reason) for episode in group][1:] == [(1, None), (None, "episode_timeout")]


@pytest.mark.parametrize(
    ("reward", "failed", "message"),
    [
        (lambda task, completions: 1, 2, "a list of 2 scores"),
        (lambda task, completions: [1], 2, "a list of 2 scores"),
        (lambda task, completions: task["missing"], 2, "in <lambda>"),
        (lambda task, completions: [None, 1], 1, "is None"),
    ],
)
async def test_a_bad_group_score_is_a_failure(client, reward, failed, message):
    (group,) = await collect(client, single_turn(rewards.per_group(reward)), [TASK], group_size=2)
    assert [message in episode.error for episode in group if episode.error] == [True] * failed


@pytest.mark.parametrize("prompt", ["one", [{"role": "user", "content": "one"}]])
async def test_trl_functions_get_their_keywords_and_give_named_parts(client, prompt):
    def right(prompts, completions, completion_ids, answer, **_):
        reply = "text" if isinstance(prompt, str) else [{"role": "assistant", "content": "text"}]
        assert (prompts, completions, completion_ids) == ([prompt] * 2, [reply] * 2, [[100] * 3] * 2)
        return [float(expected == "text") for expected in answer]

    async def elsewhere(completions):
        return [None] * len(completions)

    tasks = [{**TASK, "prompt": prompt}]
    agent = single_turn(rewards.from_trl(right, elsewhere, weights=[2, 1]))
    assert [e.reward_parts for e in (await collect(client, agent, tasks, group_size=2))[0]] == [{"right": 2}] * 2
    assert (await collect(client, single_turn(rewards.from_trl(elsewhere)), tasks))[0][0].status == "failed"


async def test_a_trl_function_finds_a_conversations_thought_in_its_content():
    reply = {"role": "assistant", "content": "42", "reasoning_content": "So."}
    conversation, seen = Conversation.ending_in(completion(text="42"), [{"role": "user"}, reply], 1, "answered"), []
    await rewards.from_trl(lambda completions: seen.extend(completions) or [0])(TASK, [conversation])
    assert seen[0][0]["content"] == "<think>\nSo.\n</think>\n\n42"


async def test_a_verl_function_gives_only_its_score(client):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": (data_source, solution_str, ground_truth) == ("set", "text", "7"), "length": 99}

    task = {"prompt": "one", "data_source": "set", "reward_model": {"ground_truth": "7"}}
    assert (await collect(client, single_turn(rewards.from_verl(compute_score)), [task]))[0][0].reward == 1


@pytest.mark.parametrize("varies", [False, True])
async def test_a_step_that_scores_the_same_throughout_is_warned_about(client, caplog, varies):
    scores = itertools.count(step=int(varies))
    await anext(Stream(client, single_turn(lambda *_: next(scores)), [TASK], group_size=3, groups_per_step=1))
    assert ("All 3 episodes of a step scored 0" in caplog.text) != varies
