import http.server
import os
import signal
import sys
import threading

import psutil
import pytest

from engine_launcher.kinds.base import Command
from engine_launcher.processes import server as process
from engine_launcher.processes import watchdog
from engine_launcher.processes.server import start_server
from rollout import RolloutError
from tests.support.servers import is_alive, wait_for

SERVER = """
import http.server, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
time.sleep(0.3)
class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Health).serve_forever()
"""


def start(script, tmp_path, timeout=60, port=None):
    def command(port):
        return Command([sys.executable, "-c", script, str(port)], {})

    return start_server(command, os.environ, tmp_path / "engine.log", timeout, port)


@pytest.fixture
def decoy():
    class Health(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Health) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("end", [lambda server: server.stop(), lambda server: os.kill(server.pid, signal.SIGKILL)])
def test_children_that_ignore_sigterm_end_with_the_server(tmp_path, end):
    server = start(SERVER, tmp_path)
    family = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
    assert len(family) == 3
    end(server)
    wait_for(lambda: not any(map(is_alive, family)), watchdog.GRACE_SECONDS + 20)
    server.stop()


def test_a_death_at_the_start_fails_at_once_with_the_end_of_the_log(tmp_path):
    script = "print('ValueError: the cause'); print('noise\\n' * 100); print('last words'); raise SystemExit(3)"
    with pytest.raises(RolloutError, match=r"(?s)code 3.*engine\.log.*the cause.*last words"):
        start(script, tmp_path, timeout=10**6)


def test_a_slow_start_names_the_setting_and_leaves_nothing_running(tmp_path):
    with pytest.raises(RolloutError, match="start_timeout"):
        start("import os, time; print(os.getpid(), flush=True); time.sleep(120)", tmp_path, timeout=2)
    assert not psutil.pid_exists(int((tmp_path / "engine.log").read_text()))


def test_a_healthy_stranger_on_the_chosen_port_is_not_mistaken_for_the_engine(tmp_path, decoy, monkeypatch):
    ports = iter([decoy, process.free_port()])
    monkeypatch.setattr(process, "free_port", lambda *_: next(ports))
    server = start(SERVER.replace("signal.signal", "print"), tmp_path)
    server.stop()
    assert server.port != decoy


def test_a_given_port_that_is_taken_is_named(tmp_path, decoy):
    with pytest.raises(RolloutError, match=f"port {decoy}"):
        start(SERVER, tmp_path, port=decoy)


def test_the_log_has_all_output_but_the_servers_keys(tmp_path):
    # The key arrives in two pieces, and the last line has no end.
    script = (
        "import os, time; key = os.environ['FLAGS'].partition('=')[2]; os.write(1, b'\\xff key=' + key[:6].encode());"
        "time.sleep(0.2); os.write(2, key[6:].encode() + b'\\nlast ' + os.environ['VLLM_API_KEY'].encode())"
    )
    command = Command(
        [sys.executable, "-c", script], {"FLAGS": "--admin-api-key=admin-0123", "VLLM_API_KEY": "sk-4567890"}
    )
    with pytest.raises(RolloutError, match=r"last \[redacted\]$"):
        start_server(lambda _: command, os.environ, tmp_path / "engine.log", 60)
    assert (tmp_path / "engine.log").read_bytes() == b"\xff key=[redacted]\nlast [redacted]"
