"""Whether a container's size changes its start, and what a guest pays to grow."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import (
    MIB,
    ROUNDS,
    SUBJECT,
    Backend,
    Bundle,
    Row,
    Target,
    benchmark,
    interleave,
    output,
    with_config,
    with_profile,
)

CROWD = 20


@benchmark("kvm")
def start_settings(backend: Backend) -> Iterator[Row]:
    plain, limited, limits = Bundle("true"), Bundle("true"), itertools.count(200 * MIB, 150 * MIB)

    def with_new_limit() -> float:
        limited.limit_memory(next(limits))
        return limited.time_run(SUBJECT)

    runs: dict[str, Callable[[], float]] = {
        "limit": with_new_limit,
        "profile": partial(plain.time_run, with_profile('allow = ["allowed.test"]')),
        "none": partial(plain.time_run, SUBJECT),
    }
    times = interleave(2 * ROUNDS[backend], runs)
    title = "A `run` of `true` with a memory limit that was never used before"
    yield Row(title, "ms", {SUBJECT: times["limit"], "none": times["none"]}, [Target(1.1, 1, "none")])
    yield Row("The same with a profile", "ms", {SUBJECT: times["profile"], "none": times["none"]})


@benchmark("kvm")
def start_crowd(_: Backend) -> Iterator[Row]:
    bundles = [Bundle("true") for _ in range(CROWD)]

    def all_at_once(runtime: str) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(CROWD) as pool:
            list(pool.map(lambda bundle: bundle.time_run(runtime), bundles))
        return round((time.perf_counter() - began) * 1000, 2)

    samples = interleave(2, {name: partial(all_at_once, name) for name in (SUBJECT, "crun")})
    yield Row(f"{CROWD} of those at once, with no limit or profile", "ms", samples)


@benchmark("kvm")
def start_large(backend: Backend) -> Iterator[Row]:
    """No limit makes a guest larger than its host, but `default_memory` can."""
    sizes = {SUBJECT: "64g", "256 MiB": "256m"}
    caches = {name: Path(tempfile.mkdtemp()) for name in sizes}
    runtimes = {name: with_config(default_memory=sizes[name], cache_dir=str(caches[name])) for name in sizes}
    kib = output(*Bundle("awk", "/MemTotal/ { print $2 }", "/proc/meminfo").run_command(runtimes[SUBJECT]))
    if int(kib) < 62 << 20:
        raise RuntimeError(f"the large guest has only {kib} KiB")
    bundle, targets = Bundle("true"), [Target(1.1, 1, "256 MiB")]
    runs = {name: partial(bundle.time_run, runtime) for name, runtime in runtimes.items()}
    yield Row("A `run` of `true` in a guest of 64 GiB", "ms", interleave(2 * ROUNDS[backend], runs), targets)
    templates = {
        name: [round(file.stat().st_size / MIB, 2) for file in cache.glob("templates/*")]
        for name, cache in caches.items()
    }
    yield Row("Its template", "MiB", templates, targets)


def release() -> Path:
    return Path(output(Path(__file__).resolve().parents[2] / "tests/upgrade/build-release").strip())


@benchmark("kvm", prepare=release)
def first_touch(_: Backend) -> Iterator[Row]:
    """Each sample is a new guest's. The time that it takes to start and to end is taken off."""
    folder = release()
    runtimes = {
        SUBJECT: os.environ["AGENTVM_TEST_BINARY"],
        "0.1.0": with_config(folder / "agentvm", kernel=str(folder / "vmlinux")),
    }
    touch, nothing = Bundle("dd", "if=/dev/zero", "of=/dev/null", "bs=1024M", "count=1"), Bundle("true")

    def time_touch(runtime: str) -> float:
        return round(touch.time_run(runtime) - nothing.time_run(runtime), 2)

    samples = interleave(3, {name: partial(time_touch, runtime) for name, runtime in runtimes.items()})
    yield Row("Touching 1 GiB for the first time", "ms", samples, [Target(1.1, 1, "0.1.0")])
