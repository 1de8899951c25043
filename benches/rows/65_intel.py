"""A start and work on small files beside crun, by the Intel lab's clock, which counts instructions."""

import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from harness import (
    ROUNDS,
    SUBJECT,
    Backend,
    Bundle,
    Row,
    Sandbox,
    Target,
    benchmark,
    interleave,
    output,
    timed,
    with_profile,
)
from harness.archive import write_archive
from harness.timing import Argument

PEER = "crun"
FILES = 1000
EVENTS = {"kvm:kvm_exit": "VM exits", "raw_syscalls:sys_enter": "Host system calls"}
TIME = "time"
# What one command cost, by the name of the event, or by TIME.
Cost = dict[str, float]


def time_of(command: list[Argument]) -> Cost:
    return {TIME: timed(*command)}


@functools.cache
def mount_tracefs() -> None:
    output("mount", "-t", "tracefs", "tracefs", "/sys/kernel/tracing")


def events_of(command: list[Argument]) -> Cost:
    """Counts on the whole host, where nothing else runs. That is slow, so no time is taken from it."""
    mount_tracefs()
    with tempfile.NamedTemporaryFile("r") as report:
        events = [f"--event={event}" for event in EVENTS]
        output("perf", "stat", "--all-cpus", "-x,", "--output", report.name, *events, "--", *command)
        return {event: int(count) for count, event in re.findall(r"^(\d+),,([^,]+)", report.read(), re.M)}


def count_rows(work: str, costs: dict[str, Cost]) -> Iterator[Row]:
    for event, title in EVENTS.items():
        subjects = [SUBJECT] if event.startswith("kvm:") else [SUBJECT, PEER]
        yield Row(f"{title} {work}", "", {subject: [costs[subject][event]] for subject in subjects})


@benchmark("intel")
def intel_start(backend: Backend) -> Iterator[Row]:
    bundle = Bundle("true")
    samples = interleave(ROUNDS[backend], {name: partial(bundle.time_run, name) for name in (SUBJECT, PEER)})
    yield Row("Bundle running `true`, `run` to exit", "ms", samples, [Target(1.7, 1, PEER)])
    yield from count_rows("in that", {name: events_of(bundle.run_command(name)) for name in samples})


def bundle_on(work: Path) -> Bundle:
    bundle = Bundle("sleep", "86400")
    config = json.loads((bundle.path / "config.json").read_text())
    config["mounts"].append({"destination": "/work", "source": str(work), "options": ["rbind"]})
    (bundle.path / "config.json").write_text(json.dumps(config))
    return bundle


def unpack_and_remove(sandbox: Sandbox, work: Path, meter: Callable[[list[Argument]], Cost]) -> list[Cost]:
    """What each of the two steps costs beyond an exec of `true`."""
    empty = meter(sandbox.exec_command("true"))
    unpack = meter(sandbox.exec_command("tar", "-C", "/work", "-xf", "/work/tree.tar"))
    if len(list(work.glob("tree/*/*"))) != FILES:
        raise RuntimeError(f"under {sandbox.runtime}, some files did not reach the host")
    remove = meter(sandbox.exec_command("rm", "-r", "/work/tree"))
    return [{key: round(step[key] - empty[key], 2) for key in empty} for step in (unpack, remove)]


def both_in_private_folder(sandbox: Sandbox) -> float:
    empty = timed(*sandbox.exec_command("true"))
    unpack = timed(*sandbox.exec_command("tar", "-C", "/work/private", "-xf", "/work/tree.tar"))
    if len(output(*sandbox.exec_command("find", "/work/private", "-type", "f")).split()) != FILES:
        raise RuntimeError(f"under {sandbox.runtime}, some files are missing")
    remove = timed(*sandbox.exec_command("rm", "-r", "/work/private/tree"))
    return round(unpack + remove - 2 * empty, 2)


def private_row(work: Path, rounds: int) -> Row:
    (work / "private").mkdir()
    samples = {}
    for name, runtime in (SUBJECT, with_profile('private = ["private"]')), (PEER, PEER):
        with Sandbox(runtime, bundle_on(work)) as sandbox:
            samples[name] = [both_in_private_folder(sandbox) for _ in range(rounds + 1)][1:]
    return Row("Both, in a `private` folder", "ms", samples, [Target(1.3, 1, PEER)])


@benchmark("intel")
def intel_files(backend: Backend) -> Iterator[Row]:
    times: dict[str, list[list[Cost]]] = {}
    counts: dict[str, list[Cost]] = {}
    # The lab's /tmp is a tmpfs.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        work = Path(folder)
        write_archive(work / "tree.tar", "tree", FILES)
        for name in SUBJECT, PEER:
            with Sandbox(name, bundle_on(work)) as sandbox:
                rounds = [unpack_and_remove(sandbox, work, time_of) for _ in range(ROUNDS[backend] + 1)]
                times[name] = rounds[1:]
                counts[name] = unpack_and_remove(sandbox, work, events_of)
        private = private_row(work, ROUNDS[backend])
    for step, title in enumerate((f"Unpacking {FILES:,} small files", "Removing them")):
        samples = {name: [costs[step][TIME] for costs in rounds] for name, rounds in times.items()}
        yield Row(title, "ms", samples, [Target(2.5, 1.3, PEER)])
        yield from count_rows("in that", {name: costs[step] for name, costs in counts.items()})
    yield private
