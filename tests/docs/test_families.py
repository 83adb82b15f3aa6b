"""Does what each row of the table of families says, on a tiny checkpoint."""

import asyncio
import re

import numpy as np
import pytest

from engine_launcher import EngineSpec, launch
from rollout import BlockingClient, Client, Sampling
from rollout.client.weights.verify import tolerance_for
from tests.support.examples import ROOT
from tests.support.families import FAMILIES, FamilyReference, build_family
from tests.support.gradients import unclipped, uneven_batch
from tests.support.servers import engine_settings
from tests.support.updates import engine_in_thread, held_totals, proven
from trainer_bridge import PPOTrainer

PROMPT = list(range(50, 200))
SAMPLING = Sampling(max_tokens=24, ignore_eos=True)
IN_CI = "qwen3_moe"


def read_table():
    section = (ROOT / "docs" / "models.md").read_text().partition("## Families\n")[2].partition("\n## ")[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", section))
    rows = [dict(zip(header, row, strict=True)) for row in rows]
    return {name: row for row in rows for name in re.findall(r"`(\w+)`", row["`model_type`"])}


TABLE = read_table()


async def gap_of_a_checked_update(client, trainer, folder, version, tolerance):
    """Trains, and updates the engine. The step moves logprobs so far that old weights could not pass."""
    before = await client.generate(PROMPT, SAMPLING)
    token_ids = [*PROMPT, *before.token_ids.tolist()]

    def distance():
        return np.abs(trainer.logprobs(token_ids)[-SAMPLING.max_tokens :] - before.logprobs).mean()

    assert distance() < tolerance
    trainer.step(uneven_batch(version, groups=1))
    assert distance() > max(0.05, 2 * tolerance)
    trainer.save_weights(folder)
    update = await client.load_weights(folder, version, check=trainer.logprobs, tolerance=tolerance)
    assert update.verified and not update.left_out
    return update.probe_gap


def test_the_table_has_every_family_that_is_tested():
    assert TABLE.keys() == FAMILIES.keys()


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}], ids=["whole", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
async def test_a_checked_update_on_the_embedded_engine(tmp_path, family, settings):
    model, export = build_family(tmp_path / "model", family), tmp_path / "export"
    trainer = PPOTrainer(unclipped(model, learning_rate=0.03, **settings))
    assert TABLE[family]["Trainer"] == ("packed" if trainer.policy.packs else "padded")
    assert TABLE[family]["Embedded engine"] == "yes"
    with engine_in_thread(model) as (url, _):
        async with Client(url) as client:
            await gap_of_a_checked_update(client, trainer, export, 1, tolerance_for("float32"))
    reference = FamilyReference(model, adapter=export) if settings else FamilyReference(export)
    np.testing.assert_allclose(trainer.logprobs(PROMPT), reference(PROMPT), atol=1e-3)


def update_through_memory(engines, model, folder, tolerance):
    """Returns the share of the engine's tensors that the checksums cover."""
    trainer = PPOTrainer(unclipped(model, learning_rate=0.01))
    with BlockingClient(engines) as client, proven(client, trainer, folder, "memory", tolerance) as weights:
        for version in (1, 2):
            trainer.step(uneven_batch(version, groups=1))
            assert not weights.publish(version).left_out
        (sources,) = weights._audit._sources.values()
        return len(sources) / len(held_totals(client)[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_updates_through_memory_on_the_embedded_engine(tmp_path, family):
    model = build_family(tmp_path / "model", family)
    with engine_in_thread(model) as (url, _):
        assert update_through_memory(url, model, tmp_path, tolerance_for("float32")) > 0.5


@pytest.mark.vllm
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name == IN_CI else [pytest.mark.chaos]) for name in FAMILIES]
)
async def test_checked_updates_on_vllm(tmp_path, family):
    # A chunk must hold whole blocks of vLLM's cache.
    changes = {"attention_chunk_size": 128} if family.startswith("llama4") else {}
    model, dtype = build_family(tmp_path / "model", family, **changes), TABLE[family]["vLLM"]
    trainer = PPOTrainer(unclipped(model, learning_rate=0.01))
    spec = EngineSpec(model=model, gpus=0, threads=1, **engine_settings("vllm"))
    with launch(spec, log_dir=tmp_path) as engines:
        assert engines.spec.dtype == dtype
        async with Client(engines) as client:
            # Twice, because a reload starts from what the last one left.
            for version in (1, 2):
                folder, tolerance = tmp_path / str(version), tolerance_for(dtype)
                await gap_of_a_checked_update(client, trainer, folder, version, tolerance)
        covered = await asyncio.to_thread(update_through_memory, engines, model, tmp_path, None)
        print(f"{family}: checksums cover {covered:.0%}")
        assert covered > 0
