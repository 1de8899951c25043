"""A guest at its limits leaves our processes within theirs and a neighbour at work, and can be removed.

SOAK_FLOODS names the floods. Each is kept up for SOAK_FLOOD_SECONDS once it has reached its limit.
"""

import os
import resource
import socket
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import echo_server
import processes
from docker import BUSYBOX, DEV, crew_of, docker, running, state_of, warm_up
from inventory import Inventory
from sandbox import PATIENCE, SLOW, size, small_disk

FLOODS = ["forks", "memory", "output", "files", "connections"]
LIMITS = [
    "--memory=256m",
    "--cpus=1",
    "--pids-limit=64",
    "--ulimit=nofile=18000",
    "--log-opt=max-size=1m",
    "--network=host",
]
OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
# What a process holds whatever the guest does.
FIXED_DESCRIPTORS = 64
# From the pages that docs/security.md lists under Limits.
BOUNDS = {
    "MiB of ours": 192,
    "MiB with QEMU": 384,
    "MiB of guest RAM": 384,
    "machine's descriptors": min(3072, OPEN_FILES * 9 // 16) + FIXED_DESCRIPTORS,
    "broker's descriptors": min(16384, 16384 * OPEN_FILES // 24640) + FIXED_DESCRIPTORS,
    "monitor's descriptors": FIXED_DESCRIPTORS,
    "processes": len(processes.CREW),
}
# Twice the 3 s that the monitor gives a killed guest.
REMOVAL_SECONDS = 6 * SLOW


def start_sink() -> tuple[int, list[socket.socket]]:
    """A mock that holds every connection, and reads from none."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    listener, held = socket.create_server(("127.0.0.1", 0), backlog=4096), list[socket.socket]()

    def hold() -> None:
        while True:
            held.append(listener.accept()[0])

    threading.Thread(target=hold, daemon=True).start()
    return listener.getsockname()[1], held


def measure(container: str) -> Counter[str]:
    crew = crew_of(container)
    assert crew.keys() == processes.CREW, f"{crew}: {docker('logs', '-n5', container)}"
    anonymous = {role: int(process.field("RssAnon:")[0]) >> 10 for role, process in crew.items()}
    return Counter(
        {
            "MiB of ours": sum(anonymous.values()) - anonymous["qemu"],
            "MiB with QEMU": sum(anonymous.values()),
            "MiB of guest RAM": int(crew["qemu"].field("RssShmem:")[0]) >> 10,
            "processes": len(processes.pids(f"docker/{container}")),
        }
        | {f"{role}'s descriptors": crew[role].descriptors() for role in ("machine", "broker", "monitor")}
    )


def withstand(flood: str, neighbour: str, echo_port: int) -> None:
    signs, disk = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    sink_port, held = start_sink()
    mounts = [f"-v{signs}:/signs", f"-v{disk}:/disk", f"-v{Path(__file__).parent}/flooder.py:/flooder.py:ro"]
    errand = f"echo answer >/tmp/file; nc 127.0.0.1 {echo_port} </tmp/file"
    peaks = Counter[str]()

    def watch() -> None:
        nonlocal peaks
        peaks |= measure(flooder)
        assert docker("exec", neighbour, "sh", "-ec", errand) == "answer"
        time.sleep(0.5)

    command = ["python3", "/flooder.py", flood, str(sink_port)]
    with small_disk(disk, 32), running(*LIMITS, *mounts, DEV, *command) as flooder:
        deadline = time.monotonic() + 5 * PATIENCE
        while not (signs / "full").exists():
            assert time.monotonic() < deadline, f"the flood of {flood} met no limit: {peaks}"
            watch()
        deadline = time.monotonic() + size("SOAK_FLOOD_SECONDS", 20)
        while time.monotonic() < deadline:
            watch()
        assert state_of(flooder) == "running 0"
        began = time.monotonic()
        docker("rm", "--force", flooder)
        removal = time.monotonic() - began
    while held:
        held.pop().close()

    print(f"{flood}: {(signs / 'full').read_text().strip()}; removed in {removal:.1f} s")
    print("   ", ", ".join(f"{peaks[name]} {name}" for name in BOUNDS))
    exceeded = [name for name, bound in BOUNDS.items() if peaks[name] > bound]
    assert not exceeded, f"past their bounds: {exceeded}"
    assert removal < REMOVAL_SECONDS


def main() -> None:
    warm_up()
    echo_port = echo_server.start()
    with running("--memory=64m", "--network=host", BUSYBOX, "sleep", "86400") as neighbour:
        inventory = Inventory()
        for flood in os.environ.get("SOAK_FLOODS", "").split() or FLOODS:
            withstand(flood, neighbour, echo_port)
            inventory.assert_unchanged()


main()
