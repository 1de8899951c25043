"""What `agentvm launch` adds to the engine's own command."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path

from harness import SUBJECT, Backend, Row, Target, benchmark, interleave, output, timed

IMAGE = "localhost/parity-busybox"
PEER = "docker run"


@benchmark("emulator", engine="docker")
def launch(_: Backend) -> Iterator[Row]:
    top = Path(tempfile.mkdtemp())
    os.environ.update(XDG_CONFIG_HOME=str(top / "config"), XDG_DATA_HOME=str(top / "share"))
    project = top / "project"
    project.mkdir()
    for number in range(100):
        (project / str(number)).write_text(f"line {number}\n" * 200)
    with chdir(project):
        output("git", "init")
        command = ("agentvm", "launch", "shell", f"--image={IMAGE}")
        output(*command, "--", "true")
        plan = json.loads(output(*command, "--dry-run", "--json", "--", "true"))
        # The printed command leaves a container waiting. This one runs `true` in its place, and ends.
        flags = [word for word in plan["run"][:-1] if word != "--detach" and not word.startswith("--name=")]
        flags.insert(2, "--rm")
        runs = {SUBJECT: partial(timed, *command, "--", "true"), PEER: partial(timed, *flags, "true")}
        samples = interleave(11, runs)
    output("docker", "rm", plan["name"])
    yield Row("A second `agentvm launch shell -- true`", "ms", samples, [Target(1.5, peer=PEER)])
