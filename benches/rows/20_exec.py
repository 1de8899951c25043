"""How long an exec takes, and how fast output leaves a container."""

import contextlib
import io
import subprocess
import time
from collections.abc import Iterator
from functools import partial

from harness import (
    MIB,
    PEERS,
    ROUNDS,
    SUBJECT,
    Backend,
    Bundle,
    Row,
    Sandbox,
    Target,
    benchmark,
    interleave,
    timed,
)


@benchmark("emulator", "kvm")
def exec_true(backend: Backend) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        sandboxes = {runtime: stack.enter_context(Sandbox(runtime)) for runtime in (SUBJECT, *PEERS)}
        samples = interleave(
            ROUNDS[backend],
            {name: partial(timed, *each.exec_command("true")) for name, each in sandboxes.items()},
        )
    yield Row("`exec` of `true`", "ms", samples, [Target(1.5, 1, "runc")] if backend == "kvm" else [])


def drain(bundle: Bundle, runtime: str) -> tuple[float, float]:
    """Returns MiB/s from the first byte to the last, and how much the sandbox's memory grew meanwhile."""
    chunk, zeros = bytearray(MIB), bytes(MIB)
    memory = []
    with subprocess.Popen(
        bundle.run_command(runtime), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert isinstance(process.stdout, io.BufferedReader)
        process.stdout.peek()
        began = time.perf_counter()
        for index in range(1024):
            if process.stdout.readinto(chunk) != MIB or chunk != zeros:
                raise RuntimeError(f"{runtime} lost or changed output in MiB {index}")
            if index % 128 == 1:
                memory.append(bundle.memory())
        seconds = time.perf_counter() - began
        if process.stdout.read() or process.wait():
            raise RuntimeError(f"{runtime} wrote too much, or failed")
    return round(1024 / seconds, 1), round(max(memory) - memory[0], 2)


@benchmark("emulator", "kvm")
def stdout(backend: Backend) -> Iterator[Row]:
    bundle = Bundle("dd", "if=/dev/zero", "bs=1M", "count=1024", "status=none")
    speeds: dict[str, list[float]] = {SUBJECT: [], "runc": []}
    growth = []
    for runtime in list(speeds) * (3 if backend == "emulator" else 1):
        speed, grown = drain(bundle, runtime)
        speeds[runtime].append(speed)
        if runtime == SUBJECT:
            growth.append(grown)
    yield Row("1 GiB through stdout, every byte checked", "MiB/s", speeds)
    yield Row("Growth of the sandbox's memory meanwhile", "MiB", {SUBJECT: growth})
