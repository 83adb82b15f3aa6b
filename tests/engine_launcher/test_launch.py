"""Launching on a real local Ray."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import ray

from engine_launcher import EngineSpec, launch, ray_cluster
from engine_launcher.processes.server import free_port
from engine_launcher.weights.untie import HEAD_FILE
from rollout import BlockingClient, RolloutError, Sampling
from rollout.fleet import gpu_lock
from rollout.runtime.signals import interrupt_once
from tests.support.servers import descendants, is_alive, listening_on, wait_for
from tests.support.trajectories import episode, row
from trainer_bridge import RayTrainer, TrainerSpec, collate

DEVICES = ["4", "6", "7", "GPU-5a2f0c1e"]
# Stands in for an engine's interpreter, where only its place and its environment matter.
STAND_IN = f"""#!{sys.executable} -S
import http.server, os, sys, time
if "--port" in sys.argv:
    print("devices", os.environ["CUDA_VISIBLE_DEVICES"], "home", os.environ["HOME"], *sys.argv, flush=True)
    if "--die" in sys.argv:
        sys.exit("out of memory")
    if "--gate" in sys.argv:
        while not os.path.exists(sys.argv[sys.argv.index("--gate") + 1]):
            time.sleep(0.02)
    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
    http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Health).serve_forever()
"""


@pytest.fixture
def stand_in(tmp_path, tiny_model):
    python = tmp_path / "python"
    python.write_text(STAND_IN)
    python.chmod(0o755)
    return {"model": tiny_model, "kind": "vllm", "python": str(python), "untie_embeddings": False}


class TestWithPretendGpus:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(DEVICES))
            with ray_cluster(cpus=2, gpus=4):
                yield

    @pytest.mark.parametrize(("replicas", "gpus"), [(4, 1), (2, 2)])
    def test_replicas_get_disjoint_devices(self, stand_in, tmp_path, replicas, gpus):
        with launch(EngineSpec(replicas=replicas, gpus=gpus, **stand_in), log_dir=tmp_path) as engines:
            assert len({endpoint.url for endpoint in engines.endpoints()}) == replicas
        reports = [(tmp_path / f"engine-{index}.log").read_text().split() for index in range(replicas)]
        devices = [report[1].split(",") for report in reports]
        assert [len(own) for own in devices] == [gpus] * replicas
        assert sorted(device for own in devices for device in own) == DEVICES
        assert {report[3] for report in reports} == {str(Path.home())}

    def test_half_gpus_share_a_device_and_an_engine_without_gpus_sees_none(self, stand_in, tmp_path):
        with launch(EngineSpec(replicas=2, gpus=0.5, **stand_in), log_dir=tmp_path / "half"):
            assert len({log.read_text().split()[1] for log in (tmp_path / "half").iterdir()}) == 1
        with launch(EngineSpec(gpus=0, **stand_in), log_dir=tmp_path):
            assert (tmp_path / "engine-0.log").read_text().startswith("devices  home")

    @pytest.mark.faults
    @pytest.mark.parametrize("takes_turns", [False, True])
    def test_workers_get_their_own_gpus_or_take_turns_on_the_engines(self, stand_in, tiny_model, tmp_path, takes_turns):
        def report_devices(batch):
            (tmp_path / f"worker-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
            return batch.rewards

        spec = EngineSpec(gpus=4 if takes_turns else 2, sleeps=takes_turns, **stand_in)
        with launch(spec, log_dir=tmp_path) as engines:
            borrowed = engines.gpu_ids if takes_turns else ()
            with RayTrainer(
                TrainerSpec(model=tiny_model, workers=2), advantage=report_devices, gpu_ids=borrowed
            ) as own:
                own.step(collate([[episode(row([5], [6]))]]))
        log = (tmp_path / "engine-0.log").read_text()
        first, second = (set(file.read_text().split(",")) for file in tmp_path.glob("worker-*"))
        assert first == second and len(first) == 2
        assert first & set(log.split()[1].split(",")) == (first if takes_turns else set())
        assert ("--enable-sleep-mode" in log, "--gpu-memory-utilization 0.65" in log) == (takes_turns, takes_turns)

    def test_engines_start_in_turn_on_one_gpu_and_together_on_different_ones(self, stand_in, tmp_path):
        def started():
            return [words[1] for log in tmp_path.glob("*.log") if (words := log.read_text().split())]

        def watch():
            try:
                wait_for(lambda: len(set(started())) == 2)
                time.sleep(2)
                return started()
            finally:
                (tmp_path / "gate").touch()

        spec = EngineSpec(replicas=4, gpus=0.5, args=("--gate", str(tmp_path / "gate")), **stand_in)
        with ThreadPoolExecutor() as pool:
            at_first = pool.submit(watch)
            with launch(spec, log_dir=tmp_path):
                assert len(at_first.result()) == 2 and sorted(started()) == sorted(2 * at_first.result())

    @pytest.mark.faults
    def test_a_trainer_and_an_engine_on_its_gpu_never_allocate_at_once(self, stand_in, tiny_model, tmp_path):
        def wait_at_gate(batch):
            (tmp_path / "stepping").touch()
            while not (tmp_path / "gate").exists():
                time.sleep(0.02)
            return batch.rewards

        with launch(EngineSpec(**stand_in), log_dir=tmp_path) as engines, ThreadPoolExecutor() as pool:
            trainer = RayTrainer(TrainerSpec(model=tiny_model), advantage=wait_at_gate, gpu_ids=engines.gpu_ids)
            with trainer:
                trainer.logprobs([5, 6])
                step = pool.submit(trainer.step, collate([[episode(row([5], [6]))]]))
                wait_for((tmp_path / "stepping").exists)
                restart = pool.submit(engines.restart, 0)
                with pytest.raises(TimeoutError):
                    restart.result(10)
                (tmp_path / "gate").touch()
                assert step.result() and restart.result()
            # As if an engine were starting.
            with ExitStack() as starting:
                starting.enter_context(gpu_lock(ray.get_runtime_context(), engines.gpu_ids))
                with trainer:
                    loaded = pool.submit(trainer.logprobs, [5, 6])
                    wait_for(lambda: "-> FLOCK" in Path("/proc/locks").read_text())
                    starting.close()
                    assert loaded.result()

    @pytest.mark.parametrize(("gpus", "allowed", "unties"), [(0, True, True), (0, False, False), (1, True, False)])
    def test_embeddings_are_untied_only_on_a_cpu(self, stand_in, tiny_model, tmp_path, gpus, allowed, unties):
        spec = EngineSpec(gpus=gpus, **stand_in | {"untie_embeddings": allowed})
        with launch(spec, log_dir=tmp_path) as engines, engines.stage_weights(tiny_model) as path_for:
            started = (tmp_path / "engine-0.log").read_text().partition(" serve ")[2].split()[0]
            assert [Path(folder, HEAD_FILE).exists() for folder in (started, path_for(0))] == [unties] * 2

    def test_a_cluster_that_is_too_small_says_need_and_supply(self, stand_in, tiny_model):
        message = r"need 1\.5 CPUs and 6 GPUs.*has 2 CPUs and 4 GPUs"
        with pytest.raises(RolloutError, match=message), launch(EngineSpec(replicas=3, gpus=2, **stand_in)):
            pass
        with pytest.raises(RolloutError, match=r"needs 3 CPUs.*has 2 CPUs"):
            RayTrainer(TrainerSpec(model=tiny_model, cpus=3)).__enter__()

    def test_a_death_at_the_start_shows_the_log_and_releases_everything(self, stand_in, tmp_path):
        spec = EngineSpec(replicas=2, args=("--die",), **stand_in)
        with pytest.raises(RolloutError, match=r"(?s)code 1.*out of memory"), launch(spec, log_dir=tmp_path):
            pass
        wait_for(lambda: ray.available_resources().get("GPU") == 4)

    def test_no_engine_survives_its_actor(self, stand_in, tmp_path):
        port = free_port()
        with launch(EngineSpec(**stand_in), log_dir=tmp_path, port=port) as engines:
            engine = listening_on(port)
            family = [engine, *engine.children()]
            engine.parent().kill()
            wait_for(lambda: not any(map(is_alive, family)))
            with pytest.raises(RolloutError, match="engine 0 lost its actor"):
                engines.watch()


@pytest.mark.faults
def test_two_engines_and_two_trainers_fit_on_two_cores_and_keep_to_loopback(tiny_model, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    environment, earlier = dict(os.environ), set(descendants())
    trainer_spec = TrainerSpec(model=tiny_model, gpus=0)
    with (
        ray_cluster(cpus=2),
        RayTrainer(trainer_spec) as first,
        RayTrainer(trainer_spec) as second,
        launch(EngineSpec(model=tiny_model, replicas=2, gpus=0), log_dir=tmp_path) as engines,
    ):
        assert first.logprobs([5, 6]) == second.logprobs([5, 6])
        unseeded = []
        for endpoint in engines.endpoints():
            with BlockingClient(endpoint.url) as client:
                unseeded.append(client.generate([5], Sampling(max_tokens=8)).token_ids.tolist())
        assert unseeded[0] != unseeded[1]

        started = set(descendants()) - earlier
        addresses = {end.ip for p in started for c in p.net_connections() for end in (c.laddr, c.raddr) if end}
        assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
        # The process that would ask for cloud metadata finds the file that tells it not to.
        dashboard = next(p for p in started if any(part.endswith("dashboard.py") for part in p.cmdline()))
        assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
    wait_for(lambda: not any(map(is_alive, started)))
    assert list(home.iterdir()) == []
    assert {name: os.environ.get(name) for name in environment} == environment


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.faults
def test_no_process_survives_the_driver(stand_in, tmp_path, signal_number):
    command = ["serve", "--model", stand_in["model"], "--engine-python", stand_in["python"], "--log-dir", tmp_path]
    with subprocess.Popen(
        [sys.executable, "-m", "rollout_cli", *command, "--port", str(free_port())],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as driver:
        assert any("Serving at" in line for line in driver.stdout)
        family = descendants(driver.pid)
        assert len(family) > 5
        # A terminal sends Ctrl-C to the whole foreground group.
        (os.killpg if signal_number == signal.SIGINT else os.kill)(driver.pid, signal_number)
    wait_for(lambda: not any(map(is_alive, family)), 30)


@pytest.mark.parametrize(
    ("own", "expected"), [(signal.default_int_handler, signal.default_int_handler), (signal.SIG_DFL, interrupt_once)]
)
def test_sigterm_goes_to_the_callers_handler_or_interrupts(own, expected):
    earlier = signal.signal(signal.SIGTERM, own)
    try:
        with ray_cluster(cpus=1):
            assert signal.getsignal(signal.SIGTERM) is expected
    finally:
        signal.signal(signal.SIGTERM, earlier)


@pytest.mark.faults
def test_it_joins_the_cluster_that_it_is_in_and_leaves_it_running(stand_in, tmp_path):
    script = (
        "import ray; from engine_launcher import EngineSpec, launch\n"
        f"with launch(EngineSpec(**{stand_in!r}), log_dir={str(tmp_path)!r}): print(ray.cluster_resources()['CPU'])"
    )
    with ray_cluster(cpus=3):
        environment = {**os.environ, "RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()[-1] == "3.0"
        assert ray.get(ray.remote(lambda: 1).remote()) == 1
