"""Runs a Ray cluster of two nodes until standard input closes. Its environment must keep Ray on loopback.

`ray start` cannot add a node in that environment, and Ray's own helper for local clusters can.
"""

import os
import sys
import tempfile
from pathlib import Path

from ray._private.utils import write_ray_address
from ray.cluster_utils import Cluster

from engine_launcher.processes.server import free_port


def main():
    assert Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    jobs_port = free_port()
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as session:
        # Ray would announce this cluster to the whole machine, and other tests would join it.
        os.environ["RAY_TMPDIR"] = session
        Path(session, "ray").mkdir()
        cluster = Cluster()
        try:
            common = {"num_cpus": 2, "dashboard_agent_listen_port": 0}
            cluster.add_node(**common, temp_dir=f"{session}/a", include_dashboard=True, dashboard_port=jobs_port)
            os.environ |= {"TMPDIR": str(Path.home() / "worker"), "CUDA_VISIBLE_DEVICES": "GPU-pretend"}
            Path(os.environ["TMPDIR"]).mkdir()
            # Also on 127.0.0.1: with any other address, even a loopback one, Ray listens on every interface.
            cluster.add_node(**common, temp_dir=f"{session}/b", num_gpus=1)
            # As `ray start` does. Otherwise a job connects to any Ray on the machine, which may be another test's.
            for node in "ab":
                write_ray_address(cluster.address, f"{session}/{node}")
            print(cluster.address, f"http://127.0.0.1:{jobs_port}", flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()


if __name__ == "__main__":
    main()
