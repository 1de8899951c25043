"""Whether memory that the guest no longer needs goes back to the host."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from harness import MIB, SUBJECT, Backend, Row, Sandbox, Target, benchmark, output

FILES = 64
WAIT_SECONDS = 30
WORK = {
    "touched and freed 1 GiB": "dd if=/dev/zero of=/dev/null bs=1024M count=1 iflag=fullblock",
    "read 1 GiB of files": "for f in /data/*; do dd if=$f of=/dev/null bs=1M; done",
}


def held_after(sandbox: Sandbox, script: str) -> float:
    """As a percentage of 1 GiB."""
    before = sandbox.bundle.memory()
    output(*sandbox.exec_command("sh", "-ec", script))
    time.sleep(WAIT_SECONDS)
    return round((sandbox.bundle.memory() - before) / 1024 * 100, 2)


@benchmark("emulator", "kvm")
def reclaim(backend: Backend) -> Iterator[Row]:
    with Sandbox() as first, Sandbox() as second, ThreadPoolExecutor() as pool:
        (first.bundle.rootfs / "data").mkdir()
        for index in range(FILES):
            # Holes cost the host nothing, and fill the guest's cache as data would.
            with open(first.bundle.rootfs / f"data/{index}", "wb") as file:
                os.ftruncate(file.fileno(), 1024 // FILES * MIB)
        figures = list(pool.map(held_after, (first, second), WORK.values()))
    for work, held in zip(WORK, figures, strict=True):
        title = f"Memory still held {WAIT_SECONDS} s after the guest {work}"
        yield Row(title, "%", {SUBJECT: [held]}, [Target(10, 2)] if backend == "kvm" else [])
