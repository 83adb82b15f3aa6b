"""An array that is only declared, and that a dialect fills in, reaches rows, Parquet and batches."""

import importlib

import msgspec
import numpy as np
import pandas
import pytest

from rollout import RolloutError, Sampling, collect, read_run, rescore
from rollout.client.core import core_of
from rollout.runs import parquet
from rollout.runs.folder import RunFolder
from rollout.token_arrays import TOKEN_ARRAYS, TokenArray
from tests.support.fake_engine import reply
from tests.support.trajectories import episode, row
from trainer_bridge import collate


@pytest.fixture(autouse=True)
def ranks():
    TOKEN_ARRAYS["ranks"] = TokenArray(np.int16, -1)
    importlib.reload(parquet)
    yield
    del TOKEN_ARRAYS["ranks"]
    importlib.reload(parquet)


def send_arrays(client, arrays_for):
    dialect = core_of(client).pool.replicas[0].dialect
    parse = dialect.parse

    def parse_with_arrays(body, width):
        parsed = parse(body, width)
        return msgspec.structs.replace(parsed, arrays=arrays_for(parsed.token_ids))

    dialect.parse = parse_with_arrays


def tens(token_ids):
    return {"ranks": (10 * token_ids).astype(np.int16)}


async def test_it_travels_through_continuations_turns_parquet_and_batches(fake, client, tmp_path):
    async def two_turns(session, task):
        first = await session.generate([5])
        await session.generate([5, *first.token_ids, 6])
        return 1

    send_arrays(client, tens)
    fake.script.extend([reply([11, 12], "abort"), reply([13]), reply([14, 15])])
    groups = await collect(client, two_turns, [{}])
    with RunFolder(tmp_path, {}, {}) as run:
        run.write_part(1, "train", 1, groups)
    saved = list(read_run(tmp_path))
    for ((trajectory,),) in (groups, saved):
        assert trajectory.rows[0].arrays["ranks"].tolist() == [-1, 110, 120, 130, -1, 140, 150]
    column = pandas.read_parquet(tmp_path / "trajectories")["ranks"][0]
    assert np.isnan(column).tolist() == (~groups[0][0].rows[0].loss_mask).tolist()
    assert collate(saved).to("cpu").arrays["ranks"].tolist() == [[0, 110, 120, 130, 0, 140, 150]]
    ((rescored,),) = await rescore(saved, lambda task, last: last.arrays["ranks"].sum())
    assert rescored.reward == 140 + 150


async def test_it_is_cut_with_the_tokens_after_a_stop_string_that_spans_two_attempts(fake, client, tokenizer):
    ids = tokenizer.encode("one two three four")
    send_arrays(client, tens)
    fake.script.extend([reply(ids[:1], "abort"), reply(ids[1:])])
    out = await client.generate([5], Sampling(stop=("one two",)))
    assert len(out.token_ids) < len(ids) and out.arrays["ranks"].tolist() == (10 * out.token_ids).tolist()


@pytest.mark.parametrize(
    ("arrays_for", "message"),
    [
        (lambda ids: tens(ids[1:]), "ranks has shape"),
        (lambda ids: {"ranks": ids}, "not declared with that dtype"),
        (lambda ids: {"other": ids}, "not declared"),
        (lambda ids: tens(ids) if len(ids) == 2 else None, "only some replies of one sequence have ranks"),
    ],
)
async def test_a_wrong_or_missing_array_is_an_error(fake, client, arrays_for, message):
    send_arrays(client, arrays_for)
    fake.script.append(reply([11, 12], "abort"))
    with pytest.raises(RolloutError, match=message):
        await client.generate([5])


async def test_a_batch_refuses_an_array_that_only_some_episodes_have(client):
    async def agent(session, task):
        await session.generate([5])
        return 1

    send_arrays(client, tens)
    with pytest.raises(RolloutError, match="only some of the episodes have ranks"):
        collate([*await collect(client, agent, [{}]), [episode(row([5], [6]))]])
