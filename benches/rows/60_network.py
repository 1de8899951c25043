"""TCP between the host and a container on a bridge, beside the usual ways to network a VM."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from harness import SUBJECT, Backend, Bundle, Row, Sandbox, Target, benchmark, interleave, output
from harness.microvm import microvm
from harness.timing import Argument

BUILD_LOAD = Path(__file__).resolve().parents[2] / "tests/network/build-load"
PASST, TAP = "QEMU with passt", "QEMU with a tap"
PORT = 5000
ROUNDS, SECONDS = 3, "1.5"

GUEST_INIT = """#!/bin/busybox sh
/bin/busybox mount -t devtmpfs dev /dev
exec </dev/null >/dev/null 2>&1
/bin/busybox ip address add {address}/24 dev eth0
/bin/busybox ip link set eth0 mtu {mtu} up
/bin/busybox ip route add default via 192.0.2.1
# passt must hear from the guest to learn its Ethernet address.
/bin/busybox ping -c 1 -W 1 192.0.2.1
exec /load serve 0.0.0.0:{port}
"""


def build_load() -> str:
    return output(BUILD_LOAD).strip()


@contextmanager
def running(*command: Argument) -> Iterator[None]:
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def qemu(bundle: Bundle, mtu: int, netdev: str) -> list[Argument]:
    """Boots our kernel in the bundle's network namespace, into a server with the bundle's address."""
    root = bundle.path / "initramfs"
    (root / "bin").mkdir(parents=True)
    (root / "dev").mkdir()
    shutil.copy(bundle.rootfs / "bin/busybox", root / "bin")
    shutil.copy(bundle.rootfs / "load", root)
    (root / "init").write_text(GUEST_INIT.format(address=bundle.address, mtu=mtu, port=PORT))
    (root / "init").chmod(0o755)
    output("sh", "-c", "cd $0 && find . | bin/busybox cpio -o -H newc >$0.cpio", root)
    return [
        *("nsenter", f"--net=/run/netns/{bundle.name}", *microvm(memory_mib=512), "-initrd", f"{root}.cpio"),
        *("-device", "virtio-net-device,netdev=net", "-netdev", f"{netdev},id=net"),
    ]


def start_passt(stack: ExitStack) -> Bundle:
    bundle = Bundle()
    socket = Path(tempfile.mkdtemp()) / "passt"
    socket.parent.chmod(0o777)
    passt = ["passt", "--foreground", "--quiet", "--no-map-gw", f"--socket={socket}", f"--tcp-ports={PORT}"]
    stack.enter_context(running("nsenter", f"--net=/run/netns/{bundle.name}", *passt))
    output("timeout", "60", "sh", "-c", "until test -S $0; do sleep 0.1; done", socket)
    netdev = f"stream,server=off,addr.type=unix,addr.path={socket}"
    stack.enter_context(running(*qemu(bundle, 65520, netdev)))
    # passt ends if a connection arrives before QEMU has.
    connected = (
        "until ss --net $0 --no-header --unix state established src $1 | grep -q .; do sleep 0.2; done"
    )
    output("timeout", "180", "sh", "-c", connected, bundle.name, socket)
    return bundle


def start_tap(stack: ExitStack) -> Bundle:
    bundle = Bundle()
    links = [
        "address flush dev eth0",
        "tuntap add tap0 mode tap",
        "link add bridge0 up type bridge",
        "link set eth0 master bridge0",
        "link set tap0 master bridge0 up",
    ]
    output("ip", "-netns", bundle.name, "-batch", "-", stdin="\n".join(links))
    stack.enter_context(running(*qemu(bundle, 1500, "tap,ifname=tap0,script=no,downscript=no")))
    return bundle


def measure(load: str, server: Bundle, test: str, *idle: str) -> float:
    return float(output("prlimit", "--nofile=4096", load, f"{server.address}:{PORT}", test, SECONDS, *idle))


def measure_peer(load: str, server: Bundle, test: str) -> float:
    """passt now and then resets a connection, which says nothing of its speed."""
    for _ in range(3):
        with suppress(RuntimeError):
            return measure(load, server, test)
    return measure(load, server, test)


def await_server(load: str, server: Bundle) -> None:
    deadline = time.monotonic() + 180
    while subprocess.call(
        ["timeout", "5", load, f"{server.address}:{PORT}", "count", "1"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ):
        if time.monotonic() > deadline:
            raise RuntimeError(f"no server answers at {server.address}")
        time.sleep(0.5)


@benchmark("emulator", "kvm", prepare=build_load)
def network(backend: Backend) -> Iterator[Row]:
    load = build_load()
    ours = Bundle("/load", "serve", f"0.0.0.0:{PORT}", open_files=4096)
    shutil.copy(load, ours.rootfs)
    servers = {SUBJECT: ours}
    targets = []
    with ExitStack() as stack:
        stack.enter_context(Sandbox(bundle=ours))
        if backend == "kvm":
            servers |= {PASST: start_passt(stack), TAP: start_tap(stack)}
            # TCP into the container is close to its bound, so other work on the host can make it miss.
            targets = [Target(1, peer=PASST, at_least=True), Target(0.5, 1, TAP, at_least=True)]
        for server in servers.values():
            await_server(load, server)

        def compare(test: str) -> dict[str, list[float]]:
            subjects = {
                name: partial(measure if server is ours else measure_peer, load, server, test)
                for name, server in servers.items()
            }
            return interleave(ROUNDS, subjects)

        yield Row("TCP into the container", "MiB/s", compare("upload"), targets)
        yield Row("TCP out of the container", "MiB/s", compare("download"), targets)
        yield Row("TCP round trip of one byte", "µs", compare("round-trips"))
        yield Row("New connections, one at a time", "a second", compare("connections"))

        busy = partial(measure, load, ours)
        samples = interleave(
            ROUNDS, {SUBJECT: partial(busy, "download", "1000"), "alone": partial(busy, "download")}
        )
        title = "TCP out of the container, beside 1,000 idle connections"
        # A burst of other work on the host can make this miss.
        yield Row(title, "MiB/s", samples, [Target(0.8, peer="alone", at_least=True)])
