"""What idle sandboxes cost, thirty at a time."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from harness import SUBJECT, Backend, Bundle, Row, Sandbox, Target, benchmark, kibibytes

COUNT = 30
SETTLE_SECONDS = 10
WATCH_SECONDS = 10


def nested_page_tables() -> float:
    """KVM's tables, in MiB. They belong to no process, so this is the whole host's figure."""
    return kibibytes(Path("/proc/meminfo"), "SecPageTables") / 1024


def kernel_memory() -> float:
    """The whole host's slabs that cannot be reclaimed, stacks, and other such memory, in MiB."""
    names = "SUnreclaim", "VmallocUsed", "Percpu"
    # The stacks are among what vmalloc has given out.
    return sum(kibibytes(Path("/proc/meminfo"), name) for name in names) / 1024


def own_memory(bundle: Bundle) -> float:
    """PSS in MiB, less guest RAM: the mappings that are writable and left out of core dumps."""
    kib = 0
    for process in bundle.processes():
        for pss, flags in re.findall(
            r"^Pss: +(\d+).*?^VmFlags: (.*?)$", (process / "smaps").read_text(), re.M | re.S
        ):
            kib += 0 if {"wr", "dd"} <= set(flags.split()) else int(pss)
    return round(kib / 1024, 2)


def activity(bundle: Bundle) -> tuple[int, int]:
    """Nanoseconds on a CPU, and times scheduled, of all its threads so far."""
    stats = [
        file.read_text().split()
        for process in bundle.processes()
        for file in process.glob("task/*/schedstat")
    ]
    return sum(int(fields[0]) for fields in stats), sum(int(fields[2]) for fields in stats)


def idle_rows(bundles: list[Bundle]) -> Iterator[Row]:
    before = [activity(bundle) for bundle in bundles]
    time.sleep(WATCH_SECONDS)
    cpu, wake_ups = [], []
    for bundle, (nanoseconds, scheduled) in zip(bundles, before, strict=True):
        now = activity(bundle)
        cpu.append(round((now[0] - nanoseconds) / (WATCH_SECONDS * 1e7), 3))
        wake_ups.append((now[1] - scheduled) / WATCH_SECONDS)
    yield Row("CPU of an idle sandbox", "% of a core", {SUBJECT: cpu}, [Target(1)])
    yield Row("Wake-ups of an idle sandbox", "a second", {SUBJECT: wake_ups}, [Target(goal=0)])


def total_memory(bundles: list[Bundle]) -> float:
    return sum(bundle.memory() for bundle in bundles) + nested_page_tables()


def peer_cost(peer: str, bundles: list[Bundle]) -> float:
    """What each container after the first adds. Thirty of runsc's would take minutes in the lab."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(Sandbox(peer, bundles[0]))
        first = total_memory(bundles[:1])
        for bundle in bundles[1:]:
            stack.enter_context(Sandbox(peer, bundle))
        return round((total_memory(bundles) - first) / (len(bundles) - 1), 2)


@benchmark("kvm", "arm64")
def density(backend: Backend) -> Iterator[Row]:
    bundles = [Bundle("sleep", "86400") for _ in range(COUNT)]
    probe = Bundle("true")
    starts = {"first": [probe.time_run(SUBJECT) for _ in range(6)][1:]}
    tables, kernel = nested_page_tables(), kernel_memory()
    with contextlib.ExitStack() as stack:
        for bundle in bundles[:-1]:
            stack.enter_context(Sandbox(SUBJECT, bundle))
        starts = {SUBJECT: [probe.time_run(SUBJECT) for _ in range(5)]} | starts
        stack.enter_context(Sandbox(SUBJECT, bundles[-1]))
        yield Row(f"The {COUNT}th sandbox's `run` of `true`", "ms", starts, [Target(1.3, 1.1, "first")])

        time.sleep(SETTLE_SECONDS)
        yield from idle_rows(bundles)
        own = {SUBJECT: [own_memory(bundle) for bundle in bundles]}
        yield Row("Host memory of one sandbox's processes, guest RAM aside", "MiB", own, [Target(5, 3)])
        costs = {SUBJECT: [round((total_memory(bundles) - tables) / COUNT, 2)]}
        kernel = (kernel_memory() - kernel) / COUNT

    # runc leaves only the workload running, as crun does.
    costs |= {peer: [peer_cost(peer, bundles[:4])] for peer in ("crun", "runsc")}
    yield Row(
        f"All that one more idle sandbox costs, averaged over {COUNT}",
        "MiB",
        costs,
        [Target(8 if backend == "arm64" else 5, 3)],
        plot=backend == "kvm",
    )
    whole = {SUBJECT: [round(costs[SUBJECT][0] + kernel, 2)]}
    yield Row("The same with the host kernel's slabs and stacks", "MiB", whole)
