"""Does what each row of the table of families says, on a tiny checkpoint."""

import re
import threading

import numpy as np
import pytest
import torch
from aiohttp.test_utils import TestServer as LocalServer

from engine_launcher import EngineSpec, launch
from engine_launcher.embedded.runner import Runner
from engine_launcher.embedded.scheduler import Scheduler
from engine_launcher.embedded.server import Server
from rollout import Client, Sampling
from rollout.client.weights.verify import tolerance_for
from rollout.model import load_tokenizer
from tests.support.examples import ROOT
from tests.support.families import FAMILIES, FamilyReference, build_family
from tests.support.gradients import unclipped, uneven_batch
from tests.support.servers import engine_settings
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
    # In this process, because starting one takes several times as long as the rest of the test.
    scheduler = Scheduler(Runner(model, torch.float32, torch.device("cpu"), 1000), 8, 10**4)
    threading.Thread(target=scheduler.run_forever, daemon=True).start()
    application = Server(scheduler, load_tokenizer(model), model, 256, 0).application(None)
    async with LocalServer(application, host="127.0.0.1") as server, Client(str(server.make_url(""))) as client:
        await gap_of_a_checked_update(client, trainer, export, 1, tolerance_for("float32"))
    reference = FamilyReference(model, adapter=export) if settings else FamilyReference(export)
    np.testing.assert_allclose(trainer.logprobs(PROMPT), reference(PROMPT), atol=1e-3)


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
