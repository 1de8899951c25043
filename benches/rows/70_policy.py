"""What a profile costs: many rules beside one, and intercepted TLS beside TLS that is passed through."""

import json
import os
import shutil
import socketserver
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

from harness import MIB, Backend, Bundle, Row, Sandbox, Target, benchmark, interleave, output

TESTS = Path(__file__).resolve().parents[2] / "tests"
SERVER, PORT = "192.0.2.1", 5000
SECONDS = "1.5"
# The lab's CPU encrypts slowly.
ROUNDS, DOWNLOAD_MIB = (5, 4) if "AGENTVM_LAB" in os.environ else (7, 32)
BASE_RULES = [f"load.example.com:{PORT}", "api.example.com", "www.example.com"]


def build_load() -> str:
    return output(TESTS / "network/build-load").strip()


def write_config(folder: Path) -> Path:
    """The rules that are used come last, after names, wildcards and ranges that are not."""
    kinds = "host{0}.example.org", "*.zone{0}.example.org", "2001:db8:{0}::/48"
    others = [kinds[number % 3].format(number) for number in range(1000 - len(BASE_RULES))]
    text = Path(os.environ["AGENTVM_CONFIG"]).read_text()
    for name, rules in ("few", BASE_RULES), ("many", others + BASE_RULES):
        text += f'[profiles.{name}]\nallow = {json.dumps(rules)}\nca_file = "ca.pem"\n'
        text += 'secrets.KEY = { file = "key", hosts = ["api.example.com"], header = "x-api-key" }\n'
    (folder / "key").write_text(os.urandom(24).hex())
    (folder / "hosts").write_text(f"{SERVER} load.example.com api.example.com www.example.com\n")
    (folder / "config.toml").write_text(text)
    return folder / "config.toml"


def under(profile: str, folder: Path) -> Sandbox:
    """The image with curl, which finds the load generator at /mnt/load."""
    bundle = Bundle("sleep", "86400")
    config = json.loads((bundle.path / "config.json").read_text())
    image = Path(os.environ["AGENTVM_TEST_IMAGES"], "dev")
    config["root"]["path"] = str(image)
    # The image is read-only, and has no hosts file to mount over.
    config["mounts"].append({"type": "tmpfs", "source": "tmpfs", "destination": "/etc"})
    for source, destination in (folder / "tools", "/mnt"), (folder / "hosts", "/etc/hosts"):
        config["mounts"].append(
            {"source": str(source), "destination": destination, "options": ["bind", "ro"]}
        )
    (bundle.path / "config.json").write_text(json.dumps(config))
    (folder / f"agentvm-{profile}").symlink_to(os.environ["AGENTVM_TEST_BINARY"])
    return Sandbox(str(folder / f"agentvm-{profile}"), bundle)


def serve_downloads(stack: ExitStack, folder: Path) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    block = os.urandom(MIB)

    class Download(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with context.wrap_socket(self.request, server_side=True) as client:
                client.recv(65536)
                client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % (DOWNLOAD_MIB * MIB))
                for _ in range(DOWNLOAD_MIB):
                    client.sendall(block)
                client.recv(1)

    server = stack.enter_context(socketserver.TCPServer((SERVER, 443), Download))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    stack.callback(server.shutdown)


def connections(sandbox: Sandbox) -> float:
    return float(output(*sandbox.exec_command("/mnt/load", f"{SERVER}:{PORT}", "connections", SECONDS)))


def download(sandbox: Sandbox, host: str) -> float:
    curl = "curl", "-fsS", "-o", "/dev/null", "-w", "%{time_pretransfer} %{time_total}", f"https://{host}/"
    began, ended = map(float, output(*sandbox.exec_command(*curl)).split())
    return round(DOWNLOAD_MIB / (ended - began), 1)


@benchmark("emulator", "kvm", prepare=build_load)
def policy(_: Backend) -> Iterator[Row]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        output(TESTS / "policy/make-certificates", folder)
        (folder / "tools").mkdir()
        load = shutil.copy(build_load(), folder / "tools")
        stack.enter_context(patch.dict(os.environ, AGENTVM_CONFIG=str(write_config(folder))))
        few, many = (stack.enter_context(under(profile, folder)) for profile in ("few", "many"))
        serve_downloads(stack, folder)
        server = subprocess.Popen([load, "serve", f"{SERVER}:{PORT}"], stdout=subprocess.PIPE)
        stack.enter_context(server)
        stack.callback(server.kill)
        assert server.stdout
        server.stdout.readline()

        samples = interleave(
            ROUNDS, {"1,000 rules": partial(connections, many), "3 rules": partial(connections, few)}
        )
        target = Target(0.91, peer="3 rules", at_least=True)
        yield Row("New connections to an allowed name, under 1,000 rules", "a second", samples, [target])

        hosts = {"intercepted": "api.example.com", "passed through": "www.example.com"}
        samples = interleave(ROUNDS, {name: partial(download, few, host) for name, host in hosts.items()})
        # The figure is close to this bound, so other work on the host can make it miss.
        target = Target(0.5, 0.8, "passed through", at_least=True)
        yield Row("An HTTPS download that is intercepted and masked", "MiB/s", samples, [target])
