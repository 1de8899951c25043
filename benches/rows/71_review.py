"""What review costs in a git project of real size, and on a very large file."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from harness import MIB, SUBJECT, Backend, Bundle, Row, Sandbox, Target, benchmark, interleave, output, timed

ROUNDS = 5
TRACKED = 20_000
IGNORED = 100_000
LARGE_MIB = 1024
THREE_EDITS = "cd /work; for file in src/0/0 src/1/1 src/2/2; do echo more >>$file; done"
# A build reads a part of the sources and of the dependencies, and writes ignored objects.
BUILT = 1000
BUILD = (
    f"cd /work; mkdir build; for n in $(seq 0 {BUILT // 100 - 1}); do "
    "cat src/$n/* node_modules/$n/* | gzip >build/$n.new; mv build/$n.new build/$n.o; done; "
    "cp -r src/0 src/1 src/2 build; cat build/*.o build/*/* >build/program; rm -r build"
)


def fill(top: Path, files: int) -> None:
    for number in range(files):
        folder = top / str(number // 100)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(number % 100)).write_text(f"line {number}\n" * 200)


def git_project() -> Path:
    """A project that is packed as a clone is, with its tracked files in src/."""
    work = Path(tempfile.mkdtemp())
    fill(work / "src", TRACKED)
    fill(work / "node_modules", IGNORED)
    (work / ".gitignore").write_text("node_modules/\nbuild/\n")
    git = partial(output, "git", "-C", work, "-c", "user.name=b", "-c", "user.email=b@", "-c", "gc.auto=0")
    git("init")
    git("add", "--all")
    git("commit", "--quiet", "--message", "first")
    git("gc", "--quiet")
    os.sync()
    return work


def bundle_with(work: Path, *args: str) -> Bundle:
    bundle = Bundle(*args)
    config = json.loads((bundle.path / "config.json").read_text())
    config["mounts"].append({"destination": "/work", "source": str(work), "options": ["rbind"]})
    (bundle.path / "config.json").write_text(json.dumps(config))
    return bundle


def review_flags() -> list[str | Path]:
    config = Path(tempfile.mkdtemp(), "config.toml")
    profile = '\n[profiles.bench]\nreview = ["/work"]\n'
    config.write_text(Path(os.environ["AGENTVM_CONFIG"]).read_text() + profile)
    return ["--config", config, "--profile", "bench"]


@contextmanager
def started(work: Path, *flags: str | Path) -> Iterator[tuple[Sandbox, float]]:
    """A new container, so that nothing of an earlier start is used again, and how long its start took."""
    sandbox = Sandbox(bundle=bundle_with(work, "sleep", "86400"))
    os.sync()
    took = timed(SUBJECT, *flags, "run", "--detach", "--bundle", sandbox.bundle.path, sandbox.bundle.name)
    with ExitStack() as stack:
        stack.push(sandbox)
        yield sandbox, took


def time_start(work: Path, *flags: str | Path) -> float:
    with started(work, *flags) as (_, took):
        return took


def time_copy(source: Path) -> float:
    copy = Path(tempfile.mkdtemp())
    os.sync()
    took = timed("cp", "-a", source, copy)
    shutil.rmtree(copy)
    return took


def peak_memory(*command: str) -> float:
    """The most that the command, or a child of it, had resident, in MiB."""
    # A process inherits its parent's peak, so a small one stands between.
    program = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return round(int(output(sys.executable, "-Sc", program, *command)) / 1024, 1)


@benchmark("emulator", "kvm")
def review_project(backend: Backend) -> Iterator[Row]:
    work, flags = git_project(), review_flags()
    size = f"{TRACKED:,} tracked and {IGNORED:,} ignored files"

    peer = "`cp -a` of the tracked files"
    starts = {"with": partial(time_start, work, *flags), "without": partial(time_start, work)}
    samples = interleave(ROUNDS, starts | {peer: partial(time_copy, work / "src")})
    added = [round(a - b, 2) for a, b in zip(samples["with"], samples["without"], strict=True)]
    title = f"What review adds to a start, with {size}"
    yield Row(title, "ms", {SUBJECT: added, peer: samples[peer]}, [Target(1.5, 1, peer)])

    with started(work, *flags) as (reviewed, _), started(work) as (plain, _):
        output(*reviewed.exec_command("sh", "-ec", THREE_EDITS))
        diff = [SUBJECT, "diff", reviewed.bundle.name]
        if output(*diff).count("\n+more\n") != 3:
            raise RuntimeError("diff does not show the three edits")
        peer, status = "`git status` on the host", partial(timed, "git", "-C", work, "status")
        samples = interleave(ROUNDS, {SUBJECT: partial(timed, *diff), peer: status})
        yield Row("`diff` of three edits there", "ms", samples, [Target(3, 1.5, peer)])

        builds = {
            name: partial(timed, *sandbox.exec_command("sh", "-ec", BUILD))
            for name, sandbox in ((SUBJECT, reviewed), ("without", plain))
        }
        targets = [Target(1.3, 1.1, "without")] if backend == "kvm" else []
        title = f"A build there under review, from {BUILT:,} files of each kind"
        yield Row(title, "ms", interleave(ROUNDS, builds), targets)


# The guest has no part in this figure, so one backend is enough.
@benchmark("emulator")
def review_large(_: Backend) -> Iterator[Row]:
    work = Path(tempfile.mkdtemp())
    with open(work / "large", "wb") as file:
        for _part in range(LARGE_MIB):
            file.write(b"a line of text.\n" * (MIB // 16))
    with started(work, *review_flags()) as (sandbox, _took):
        output(*sandbox.exec_command("sh", "-ec", "echo x >>/work/large"))
        peak = peak_memory(SUBJECT, "diff", sandbox.bundle.name)
    yield Row(
        f"The peak memory of `diff`, for a file of {LARGE_MIB:,} MiB", "MiB", {SUBJECT: [peak]}, [Target(100)]
    )
