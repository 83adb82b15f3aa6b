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
