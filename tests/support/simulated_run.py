"""The driver's side of a simulation: a fleet of simulated engines, and a trainer of their table."""

import json
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.numpy import load_file, save_file

from rollout import Endpoint
from rollout.fleet import UrlFleet
from tests.support.simulated_engines import distributions, logits_of, logprobs_of
from trainer_bridge import StepResult

ROOT = Path(__file__).parents[2]


class SimulatedFleet(UrlFleet):
    can_restart = True

    def __init__(self, url, urls=None):
        self._url = url
        self._endpoints = [Endpoint(url, dtype="float32") for url in urls or self.report()["urls"]]

    def report(self, route="/", data=None):
        with urllib.request.urlopen(self._url + route, data) as response:
            return json.load(response)

    def restart(self, index):
        self._endpoints[index] = Endpoint(self.report(f"/restart/{index}", b"")["urls"][index], dtype="float32")
        return self._endpoints[index]


@contextmanager
def cluster_process(model, engines, slots, seconds_per_token, batches=False):
    arguments = map(str, (model, engines, slots, seconds_per_token, "batches" * batches))
    command = [sys.executable, "-m", "tests.support.simulated_engines", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        yield SimulatedFleet(process.stdout.readline().strip())


def write_weights(folder, logits):
    folder.mkdir()
    save_file({"logits": logits}, folder / "model.safetensors")
    return folder


def check_for(version, temperature=1.0):
    return lambda token_ids: logprobs_of(distributions(logits_of(version), temperature), token_ids)[1:]


class SimulatedTrainer:
    """After n steps, its weights are `logits_of(n)`. It remembers the first two tokens of each group it learned."""

    def __init__(self, seconds_per_step=0.0, remembers=True):
        self.learned = []
        self._steps = 0
        self._logits = logits_of(0)
        self._seconds = seconds_per_step
        self._remembers = remembers

    def step(self, batch):
        end = time.monotonic() + self._seconds
        logprobs = logprobs_of(distributions(self._logits, float(batch.temperatures[0])), batch.token_ids.numpy())
        if self._remembers:
            prompts = dict(zip(batch.group_index.tolist(), batch.token_ids[:, :2].tolist(), strict=True))
            self.learned.append(sorted(prompts.values()))
        self._steps += 1
        self._logits = logits_of(self._steps)
        time.sleep(max(0, end - time.monotonic()))
        return StepResult(torch.from_numpy(logprobs))

    def logprobs(self, token_ids, temperature):
        return logprobs_of(distributions(self._logits, temperature), token_ids)[1:].tolist()

    def save_weights(self, folder):
        write_weights(folder, self._logits)

    def load_weights(self, folder):
        self._logits = load_file(folder / "model.safetensors")["logits"]

    def save_checkpoint(self, folder):
        self.save_weights(folder)
        (folder / "learned.json").write_text(json.dumps([self._steps, self.learned]))

    def load_checkpoint(self, folder):
        self.load_weights(folder)
        self._steps, self.learned = json.loads((folder / "learned.json").read_text())
