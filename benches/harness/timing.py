"""Running commands, and timing them."""

import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Argument = str | Path
LIMIT_SECONDS = 600
# A round takes many seconds in the lab.
ROUNDS = {"emulator": 15, "kvm": 7 if "AGENTVM_LAB" in os.environ else 15, "intel": 3, "arm64": 7}


def output(*command: Argument, stdin: str = "") -> str:
    """Runs the command and returns what it printed. Files, not pipes: a detached container keeps them."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        # `timeout=` would poll for the exit, which adds up to 50 ms to each figure.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, text=True
        ) as process:
            _finish(process, stdin)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            words = " ".join(map(str, command))
            raise RuntimeError(f"{words} ended with status {process.returncode}: {stderr.read()[-500:]}")
        return stdout.read()


def _finish(process: "subprocess.Popen[str]", stdin: str) -> None:
    exited = os.pidfd_open(process.pid)
    try:
        assert process.stdin
        with process.stdin:
            process.stdin.write(stdin)
        if not select.select([exited], [], [], LIMIT_SECONDS)[0]:
            process.kill()
    finally:
        os.close(exited)


def timed(*command: Argument) -> float:
    """Milliseconds from the command's start to its exit."""
    began = time.perf_counter()
    output(*command)
    return round((time.perf_counter() - began) * 1000, 2)


def interleave(rounds: int, subjects: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Samples each subject once a round, so that a change in the machine's load touches all alike.

    An extra first round fills caches and builds templates, and is not counted. Each round begins
    with another subject, so that none always follows the same one.
    """
    names = list(subjects)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(subjects[name]())
    return {name: values[1:] for name, values in samples.items()}
