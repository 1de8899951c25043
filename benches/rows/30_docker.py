"""What a user of Docker waits for."""

from collections.abc import Iterator
from functools import partial

from harness import SUBJECT, Backend, Row, Target, benchmark, interleave, output, timed

IMAGE = "localhost/parity-busybox"
RUNTIMES = (SUBJECT, "runc")


@benchmark("emulator", engine="docker")
def docker_run(_: Backend) -> Iterator[Row]:
    runs = {
        name: partial(timed, "docker", "run", "--rm", f"--runtime={name}", IMAGE, "true") for name in RUNTIMES
    }
    yield Row(
        "`docker run --rm` of `true`", "ms", interleave(11, runs), [Target(1.8, 1.3, "runc")], plot=True
    )


@benchmark("emulator", engine="docker")
def docker_exec(_: Backend) -> Iterator[Row]:
    for name in RUNTIMES:
        output("docker", "run", "--detach", f"--name={name}", f"--runtime={name}", IMAGE, "sleep", "86400")
    samples = interleave(21, {name: partial(timed, "docker", "exec", name, "true") for name in RUNTIMES})
    output("docker", "rm", "--force", *RUNTIMES)
    yield Row("`docker exec` of `true`", "ms", samples, [Target(2, peer="runc")])
