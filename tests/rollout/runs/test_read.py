import dataclasses

import pytest

from rollout import Conversation, RolloutError, best_chats, read_run, rescore, rewards
from rollout.runs.folder import RunFolder
from tests.support.trajectories import chat, episode, row, with_tool_turn

TOOLS = [{"type": "function", "function": {"name": "add"}}]


def conversation():
    roles = ["user", "assistant", "user", "assistant", "tool", "assistant"]
    turns = dataclasses.replace(with_tool_turn([1], [2], [3], [4, 5], version=1), turn_rewards=(0.25, None))
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    return dataclasses.replace(episode(turns), messages=messages, tools=TOOLS, stop_reason="answered")


def test_reading_chooses_by_split_and_step_and_needs_no_lock(tmp_path):
    with RunFolder(tmp_path, {}, {}) as run:
        for step, split, reason in [
            (0, "eval", None),
            (1, "train", None),
            (2, "dropped", "failed"),
            (2, "train", None),
        ]:
            run.write_part(step, split, step, [[chat("a", group=f"{split}{step}")]], reason)

        def names(**options):
            return [group[0].group_id for group in read_run(tmp_path, **options)]

        assert names() == ["train1", "train2"]
        assert (names(steps=range(2, 9)), names(split="dropped")) == (["train2"], ["dropped2"])
    with pytest.raises(RolloutError, match="Did you mean 'eval'"):
        read_run(tmp_path, split="evl")
    with pytest.raises(RolloutError, match="holds no trajectories"):
        read_run(tmp_path / "logs")


async def test_a_new_reward_sees_the_last_turn_and_the_conversation_as_the_first_did(tmp_path):
    with RunFolder(tmp_path, {}, {}) as run:
        run.write_part(1, "train", 1, [[conversation()]])
    seen = []
    ((rescored,),) = await rescore(read_run(tmp_path), lambda task, last: seen.append(last) or {"new": 2})
    assert (rescored.reward, rescored.reward_parts, rescored.tools) == (2.25, {"new": 2, "turns": 0.25}, TOOLS)
    (last,) = seen
    assert isinstance(last, Conversation) and (last.prompt_messages, last.stop_reason) == (3, "answered")
    assert (last.token_ids.tolist(), last.versions.tolist()) == ([4, 5], [1, 1])
    assert last.logprobs.tolist() == pytest.approx([-0.04, -0.05])


async def test_a_failure_is_never_a_score_and_holds_up_no_group_reward():
    group = [chat("a"), chat("bb", sample=1), episode(row([1], [2]), error="earlier", sample=2)]
    (alone,) = await rescore([group], lambda task, last: 1 / (len(last.text) - 1))
    assert [own.reward for own in alone] == [None, 1, None] and "ZeroDivisionError" in alone[0].error
    (together,) = await rescore([group], rewards.per_group(lambda task, lasts: [len(lasts)] * len(lasts)))
    assert [(own.reward, own.error) for own in together] == [(2, None), (2, None), (None, "earlier")]


def test_the_best_chats_are_finished_distinct_and_chosen_for_each_task():
    first = [chat("low", reward=0.1), chat("best", reward=0.8), chat("cut", "length", reward=1), chat("x", error="e")]
    later = [chat("best", reward=0.9), chat("second", reward=0.5), chat("other", reward=0.2, task={"prompt": "q"})]

    def chosen(**options):
        return [(own["messages"][-1]["content"], own["reward"]) for own in best_chats([first, later], **options)]

    assert chosen() == [("best", 0.9), ("other", 0.2)]
    assert chosen(per_task=3, min_reward=0.3) == [("best", 0.9), ("second", 0.5)]
    assert best_chats([[conversation()]])[0]["tools"] == TOOLS
