"""A real `npm ci` and a real parallel `make` in a mounted project, beside runc."""

import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from harness import SUBJECT, Backend, Bundle, Row, Sandbox, benchmark, output, timed, with_profile

MIRROR = "192.0.2.1", 4873
ADDRESS = f"{MIRROR[0]}:{MIRROR[1]}"


def prepared() -> Path:
    return Path(output(Path(__file__).resolve().parent.parent / "prepare-builds").strip())


@contextmanager
def unpacked(archive: Path) -> Iterator[Path]:
    """On a tmpfs, since the lab's ext4 is slow to reuse inodes."""
    with tempfile.TemporaryDirectory() as folder:
        output("mount", "-t", "tmpfs", "tmpfs", folder)
        try:
            output("tar", "-C", folder, "-xf", archive)
            yield Path(folder)
        finally:
            output("umount", "--lazy", folder)


def bundle_on(root: Path, work: Path) -> Bundle:
    bundle = Bundle("sleep", "86400")
    config = json.loads((bundle.path / "config.json").read_text())
    config["root"]["path"] = str(root)
    config["process"]["cwd"] = "/work"
    config["process"]["env"].append("HOME=/tmp")
    config["mounts"].append({"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"})
    config["mounts"].append({"destination": "/work", "source": str(work), "options": ["rbind"]})
    (bundle.path / "config.json").write_text(json.dumps(config))
    return bundle


class QuietHandler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def mirror_of(folder: Path) -> Iterator[None]:
    with ThreadingHTTPServer(MIRROR, partial(QuietHandler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def npm_ci(runtime: str) -> list[float]:
    inputs = prepared()
    with unpacked(inputs / "npm-root.tar") as root, unpacked(inputs / "npm-work.tar") as work:
        lock = work / "package-lock.json"
        lock.write_text(lock.read_text().replace("MIRROR", ADDRESS))
        with Sandbox(runtime, bundle_on(root, work)) as sandbox, mirror_of(inputs / "mirror"):
            took = timed(
                *sandbox.exec_command("npm", "ci", "--no-audit", "--no-fund", "--no-update-notifier")
            )
            output(*sandbox.exec_command("test", "-s", "node_modules/express/lib/express.js"))
    return [took]


@benchmark("kvm", prepare=prepared)
def build_npm(_: Backend) -> Iterator[Row]:
    yield Row(
        "`npm ci` of Express, from a local mirror", "ms", {name: npm_ci(name) for name in (SUBJECT, "runc")}
    )


@benchmark("kvm", prepare=prepared)
def build_npm_private(_: Backend) -> Iterator[Row]:
    runtime = with_profile(f'allow = ["{ADDRESS}"]\nprivate = ["node_modules"]')
    yield Row(
        "`npm ci` with `node_modules` private", "ms", {SUBJECT: npm_ci(runtime), "runc": npm_ci("runc")}
    )


@benchmark("kvm", prepare=prepared)
def build_make(_: Backend) -> Iterator[Row]:
    inputs = prepared()

    def build(runtime: str) -> list[float]:
        with unpacked(inputs / "make-work.tar") as work, Sandbox(runtime, bundle_on(root, work)) as sandbox:
            took = timed(*sandbox.exec_command("make", "-j4", "-C", "src", "lua", "MYCFLAGS=-O0"))
            output(*sandbox.exec_command("src/lua", "-e", "assert(6 * 7 == 42)"))
        return [took]

    with unpacked(inputs / "make-root.tar") as root:
        samples = {name: build(name) for name in (SUBJECT, "runc")}
    yield Row("`make -j4` of Lua", "ms", samples)
