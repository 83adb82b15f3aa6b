"""Starts the cluster of `two_nodes.py`, on loopback."""

import contextlib
import ipaddress
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.servers import descendants, is_alive

REPOSITORY = Path(__file__).parents[2]


@contextlib.contextmanager
def two_nodes(home):
    """Yields the environment of a driver. The second node's TMPDIR is `home`/worker."""
    # Without this file in its home, Ray asks cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / "token").write_text(secrets.token_hex(32))
    environment = {
        **os.environ,
        "HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN_PATH": str(home / "token"),
    }
    command = [sys.executable, "-m", "tests.support.two_nodes"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, cwd=REPOSITORY, text=True, **pipes) as nodes:
        address, jobs = nodes.stdout.readline().split()
        family = list(filter(is_alive, descendants(nodes.pid)))
        listening = {c.laddr.ip for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
        yield environment | {"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": jobs}
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
