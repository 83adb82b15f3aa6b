"""A real Ray cluster of two nodes, both on loopback, and its job server."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import ray

from engine_launcher import EngineSpec, launch
from engine_launcher.conformance.models import Reference
from rollout import BlockingClient, Sampling
from rollout.client.core import core_of
from tests.support.clusters import two_nodes
from tests.support.examples import follow
from tests.support.servers import wait_for

pytestmark = pytest.mark.faults

RAY = str(Path(sys.executable).with_name("ray"))
WORKER = "127.0.0.2"
REPOSITORY = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Only the second node has a GPU, which is a pretend one. Gives the environment of a driver."""
    with two_nodes(tmp_path_factory.mktemp("home")) as environment:
        yield environment


def drive_the_other_node(model, next_model, folder):
    """The body of a test. It needs a process of its own, because Ray reads its settings only once."""
    from engine_launcher.cluster.supervisor import Supervisor
    from engine_launcher.weights import shipping

    # As if the second node had an address of its own.
    replica = Supervisor._replica_config
    Supervisor._replica_config = lambda self, weights, is_here, _: replica(self, weights, is_here, WORKER)
    shipping.CHUNK_BYTES = 20_000
    sends, send = [], shipping.Shipper._send
    shipping.Shipper._send = lambda *arguments: sends.append(arguments) or send(*arguments)
    export, worker_files = Path(folder, "export"), Path(os.environ["HOME"], "worker")
    shutil.copytree(next_model, export)
    spec = EngineSpec(model=model, kind="embedded", replicas=2, gpus=0.5, dtype="float32")
    with launch(spec, log_dir=folder) as engines, BlockingClient(engines) as client:
        endpoints, stage = engines.endpoints(), engines.stage_weights
        assert all(endpoint.url.startswith(f"http://{WORKER}:") for endpoint in endpoints)
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(f"{endpoints[0].url}/pause", b"")

        @contextlib.contextmanager
        def stage_and_delete_the_export(path):
            with stage(path) as path_for:
                shutil.rmtree(path)
                assert Path(path_for(0)).is_relative_to(worker_files)
                yield path_for

        engines.stage_weights = stage_and_delete_the_export
        reference = Reference(next_model)
        assert not client.load_weights(export, 1, check=reference).left_out
        assert len(sends) == 2, "the starting weights and the update, once each for two engines"

        # The first engine's new process gets the update from its node's copy.
        ray.kill(engines._supervisors[0]._actor)
        while not client.counters.restarts or core_of(client).pool.replicas[0].state.fault:
            out = client.generate([50], Sampling(max_tokens=4, ignore_eos=True))
            np.testing.assert_allclose(out.logprobs, reference.of_reply([50], out.token_ids), atol=1e-3)
        assert len(sends) == 2
        keys = [endpoint.api_key for endpoint in (*endpoints, *engines.endpoints())]
        both_nodes = Path(ray._private.worker._global_node.get_temp_dir_path()).parent
    assert Path(folder, "engine-0.log").read_text().count("Serving") == 2
    ray_logs = list(filter(Path.is_file, both_nodes.glob("[ab]/session_2*/logs/**/*")))
    assert ray_logs
    for log in (*Path(folder).glob("*.log"), *ray_logs):
        assert not any(key.encode() in log.read_bytes() for key in keys), log
    wait_for(lambda: not list(worker_files.glob("rollout-*")))


def test_engines_on_another_node_get_a_key_and_weights_whose_export_is_gone(cluster, tiny_model, other_model, tmp_path):
    script = f"import sys, {__name__} as tests; tests.drive_the_other_node(*sys.argv[1:])"
    command = [sys.executable, "-c", script, tiny_model, other_model, tmp_path]
    result = subprocess.run(command, env=cluster, cwd=REPOSITORY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_submitted_job_trains_with_the_users_reward_and_its_output_outlives_it(cluster, tiny_model, tmp_path):
    project = tmp_path / "project"
    shutil.copytree(REPOSITORY / "scripts", project / "scripts")
    shutil.copy(REPOSITORY / "configs" / "addition.jsonl", project)
    (project / "mine.py").write_text("def reward(task, completion):\n    return {'mine': len(completion.text)}\n")

    def submit(out):
        script = ["python", "scripts/train.py", "--model", tiny_model, "--tasks", "addition.jsonl", "--out", out]
        script += ["--reward", "mine.py:reward", "--steps", "1", "--gpus", "0"]
        command = [RAY, "job", "submit", "--working-dir", ".", "--", *script]
        return subprocess.run(command, env=cluster, cwd=project, capture_output=True, text=True)

    refused = submit("runs/lost")
    assert refused.returncode and "give an absolute path" in refused.stdout, refused.stdout
    result = submit(tmp_path / "run")
    assert result.returncode == 0, result.stdout
    metrics = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[1])
    assert metrics["reward/mine"] > 0 and metrics["logprob_gap"] < 1e-3
    assert (tmp_path / "run" / "checkpoints" / "step-000001" / "model.safetensors").exists()


def test_the_guide_to_clusters_can_be_followed(cluster, tiny_model, tmp_path):
    (tmp_path / "project").mkdir()
    options = {"RAY_ADDRESS": cluster["RAY_API_SERVER_ADDRESS"], "OUT": str(tmp_path / "run")}
    printed = follow(
        REPOSITORY / "docs" / "cluster.md", tmp_path / "project", tiny_model, environment=cluster | options
    )
    assert "Engines: 2 x" in printed and (tmp_path / "run" / "checkpoints" / "step-000002").exists()
