import dataclasses

import numpy as np

from rollout import Completion, Row, Trajectory
from rollout.records import VersionSpan


def completion(token_ids=(7,), logprobs=None, text="", version=0, finish_reason="stop"):
    logprobs = [-0.5] * len(token_ids) if logprobs is None else logprobs
    spans = (VersionSpan(version, 0, len(token_ids)),)
    return Completion(np.array(token_ids, np.int32), np.array(logprobs, np.float32), text, finish_reason, spans)


def row(prompt, sampled, temperature=1.0, **options):
    return Row.from_turn(np.array(prompt, np.int32), completion(sampled, **options), temperature)


def episode(*rows, reward=1.0, group="g", sample=0, error=None, task=None):
    reward = None if error else reward
    return Trajectory(group, sample, 0, task or {"prompt": "p"}, rows, reward, error=error)


def chat(reply, finish_reason="stop", **options):
    messages = [{"role": "user", "content": "p"}, {"role": "assistant", "content": reply}]
    one_turn = episode(row([5], [6], text=reply, finish_reason=finish_reason), **options)
    return dataclasses.replace(one_turn, messages=messages)


def with_tool_turn(prompt, first, tool, second, **options):
    """A row whose logprobs are minus a hundredth of their token ids."""
    start = row(prompt, first, logprobs=[-token / 100 for token in first])
    reply = completion(second, [-token / 100 for token in second], **options)
    return start.extended(np.array([*prompt, *first, *tool], np.int32), reply, 1)


def long_tailed_groups(seed, groups, group_size, prompt, reply):
    """Log-normal lengths around the medians `prompt` and `reply`, with a sigma of 0.5 and of 1, up to 4,096."""
    rng = np.random.default_rng(seed)

    def ids(median, sigma):
        return rng.integers(0, 384, int(np.clip(median * rng.lognormal(0, sigma), 1, 4096)))

    prompts = [ids(prompt, 0.5) for _ in range(groups)]
    return [
        [episode(row(own, ids(reply, 1)), reward=rng.random(), group=str(group)) for _ in range(group_size)]
        for group, own in enumerate(prompts)
    ]
