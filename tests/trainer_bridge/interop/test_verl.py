"""Against the real verl."""

import pytest
import torch
from torch.testing import assert_close

from engine_launcher.conformance.models import Reference
from rollout import BlockingClient, Sampling
from trainer_bridge import collate, to_verl
from trainer_bridge.algorithms.advantages import gae, grpo, grpo_unnormalized, leave_one_out, whitening

pytestmark = pytest.mark.trainers


async def two_turns(session, task):
    first = await session.generate(task["ids"], Sampling(max_tokens=len(task["ids"]), temperature=0.7))
    await session.generate([*task["ids"], *first.token_ids, 9, 10], Sampling(max_tokens=3, temperature=0.7))
    return float(first.token_ids[0]) / 100


@pytest.fixture(scope="module")
def groups(shared_engine, tiny_model):
    with BlockingClient(shared_engine) as client:
        client.load_weights(tiny_model, 0)
        return client.collect(two_turns, [{"ids": [5, 6]}, {"ids": [7, 8, 9, 10, 11]}], group_size=4, seed=0)


@pytest.fixture
def data(groups):
    from verl import DataProto

    return DataProto.from_single_dict(to_verl(groups, pad_id=0, prompt_length=8, response_length=12))


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.9, 0.8)])
def test_our_gae_is_verls(gamma, lam):
    from verl.trainer.ppo.core_algos import compute_gae_advantage_return

    torch.manual_seed(0)
    mask = (torch.rand(6, 12) < 0.6) & (torch.arange(12) < torch.tensor([12, 9, 3, 12, 7, 1])[:, None])
    mask[:, 0] = True
    values, rewards = torch.randn(6, 12), torch.randn(6, 12) * (mask & (torch.rand(6, 12) < 0.4))
    last = (mask * torch.arange(12)).argmax(1, keepdim=True)
    final = torch.randn(6, 1)
    expected = compute_gae_advantage_return(rewards.scatter_add(1, last, final), values, mask.float(), gamma, lam)
    rows = zip(rewards.scatter_add(1, last, final), values, mask, strict=True)
    advantages, returns = zip(*(gae(own[kept], value[kept], gamma, lam) for own, value, kept in rows), strict=True)
    assert_close(whitening(advantages)(torch.cat(advantages)), expected[0][mask])
    assert_close(torch.cat(returns), expected[1][mask])


def test_verl_splits_our_batch_and_finds_the_engines_logprobs_in_it(data, tiny_model):
    from verl import DataProto
    from verl.utils.model import compute_position_id_with_mask
    from verl.utils.torch_functional import logprobs_from_logits_naive

    data.check_consistency()
    batch = DataProto.concat(data.chunk(2)).batch
    assert batch["position_ids"].equal(compute_position_id_with_mask(batch["attention_mask"]))
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}
    logits = Reference(tiny_model).model(**inputs).logits[:, -13:-1] / 0.7
    logprobs, mask = logprobs_from_logits_naive(logits, batch["responses"]), batch["response_mask"].bool()
    assert_close(logprobs[mask], batch["rollout_log_probs"][mask], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("estimator", "normalised", "ours"),
    [("grpo", True, grpo), ("grpo", False, grpo_unnormalized), ("rloo", False, leave_one_out)],
)
def test_verls_trainer_gets_our_advantages_from_our_batch(data, groups, estimator, normalised, ours):
    from verl.trainer.ppo.ray_trainer import compute_advantage

    data.batch["token_level_rewards"] = data.batch["rm_scores"]
    found = compute_advantage(data, estimator, norm_adv_by_std_in_grpo=normalised).batch["advantages"]
    batch = collate(groups)
    expected = ours(batch.rewards, batch.group_index, batch.episode_index)[:, None] * data.batch["response_mask"]
    assert expected.abs().max() > 0.1
    assert_close(found, expected)
