"""What a snapshot at every turn costs an agent."""

import http.server
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

from harness import SUBJECT, Backend, Bundle, Row, Sandbox, Target, benchmark, interleave, output, timed

SERVER = "192.0.2.1"
ROUNDS, TURNS, BAD_TURN, FILES = 3, 30, 20, 100
MODEL_SECONDS = 2
# Each turn edits a file and writes another, and one removes all that the run began with.
AGENT = f"""cd /work
for turn in $(seq {TURNS}); do
    wget -qO /dev/null --post-data "turn $turn" http://api.example.com/v1/messages
    if [ $turn = {BAD_TURN} ]; then rm -rf src; mkdir src; else echo $turn >>src/0; seq 999 >src/new$turn; fi
done"""
RESET = f"cd /work; rm -rf src; mkdir src; for n in $(seq {FILES}); do seq 2000 >src/$n; done"


class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        time.sleep(MODEL_SECONDS)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def write_config(folder: Path) -> Path:
    """The two profiles differ only in their snapshots."""
    text = Path(os.environ["AGENTVM_CONFIG"]).read_text()
    for name, line in ("turns", 'snapshots = "turns"'), ("plain", ""):
        text += f'[profiles.{name}]\nallow = ["api.example.com"]\nreview = true\n{line}\n'
    (folder / "hosts").write_text(f"{SERVER} api.example.com\n")
    (folder / "config.toml").write_text(text)
    return folder / "config.toml"


def under(profile: str, folder: Path) -> Sandbox:
    bundle = Bundle("sleep", "86400")
    config = json.loads((bundle.path / "config.json").read_text())
    config["mounts"] += [
        {"source": tempfile.mkdtemp(), "destination": "/work", "options": ["rbind"]},
        {"source": str(folder / "hosts"), "destination": "/etc/hosts", "options": ["bind", "ro"]},
    ]
    (bundle.path / "config.json").write_text(json.dumps(config))
    (folder / f"agentvm-{profile}").symlink_to(os.environ["AGENTVM_TEST_BINARY"])
    return Sandbox(str(folder / f"agentvm-{profile}"), bundle)


def run_agent(sandbox: Sandbox) -> float:
    output(*sandbox.exec_command("sh", "-ec", RESET))
    return round(timed(*sandbox.exec_command("sh", "-ec", AGENT)) / 1000, 2)


@benchmark("emulator", "kvm")
def turns(_: Backend) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(patch.dict(os.environ, AGENTVM_CONFIG=str(write_config(folder))))
        ours, plain = (stack.enter_context(under(profile, folder)) for profile in ("turns", "plain"))
        server = stack.enter_context(http.server.HTTPServer((SERVER, 80), Model))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)

        samples = interleave(
            ROUNDS, {"with snapshots": partial(run_agent, ours), "without": partial(run_agent, plain)}
        )
        newest = json.loads(output(SUBJECT, "snapshots", "--json", ours.bundle.name))[-1]["turn"]
        if newest != (ROUNDS + 1) * TURNS - 1:
            raise RuntimeError(f"not every turn has a snapshot: the last is turn-{newest}")
        title = f"{TURNS} turns of an agent whose model takes {MODEL_SECONDS} s"
        yield Row(title, "s", samples, [Target(1.1, peer="without")])
