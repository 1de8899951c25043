"""What can go wrong in a container's life. Each function takes a new container, and checks the aftermath."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

from life import PHASES, Life
from sandbox import small_disk, wait_until

ENDINGS = ("kill", "delete")


def assert_survives(life: Life, phase: str) -> None:
    """The command of that phase has failed somehow, and nothing else has."""
    if phase in ("create", "start", *ENDINGS):
        life.assert_usable_or_ended()
    else:
        life.assert_usable()


def killed_command(life: Life, phase: str) -> None:
    life.reach(phase)
    command = life.begin(phase)
    life.wait_into(phase)
    command.process.kill()
    command.finish()
    assert_survives(life, phase)


def killed_process(life: Life, role: str, phase: str) -> None:
    life.reach(phase)
    command = life.begin(phase)
    life.wait_into(phase)
    wait_until(f"there is a {role}", lambda: command.process.poll() is not None or role in life.processes())
    if victim := life.processes().get(role):
        victim.kill()
    assert victim or phase in ENDINGS, f"there is no {role}: {command.said()}"
    command.finish()
    life.await_end()


def killed_oom_reporter(life: Life, phase: str) -> None:
    life.reach(phase)
    wait_until("there is an OOM reporter", lambda: "OOM reporter" in life.processes())
    life.processes()["OOM reporter"].kill()
    life.complete(phase)
    if phase in ENDINGS:
        life.await_end()
    else:
        life.assert_usable()


def killed_exec_proxy(life: Life, phase: str) -> None:
    life.reach("exec")
    execed = life.exec("exec tail -f /dev/null")
    wait_until("there is an exec proxy", lambda: "exec proxy" in life.processes())
    victim = life.processes()["exec proxy"]
    if phase == "resume":
        life.complete("pause")
    command = life.begin(phase)
    life.wait_into(phase)
    victim.kill()
    command.succeed()
    assert execed.finish().status != 0
    if phase in ENDINGS:
        life.await_end()
    else:
        life.assert_usable()
        wait_until("its process has ended", lambda: life.exec("! pidof tail").finish().status == 0)


def guest_panic(life: Life) -> None:
    life.config["linux"]["readonlyPaths"] = []
    life.config["linux"]["resources"]["memory"]["limit"] //= 4
    life.reach("exec")
    panic = "echo 2 >/proc/sys/vm/panic_on_oom; dd if=/dev/zero of=/dev/null bs=40M"
    assert life.exec(panic).finish().status != 0
    life.await_end()
    assert "Kernel panic" in life.creation.said(), life.creation.said()


@contextlib.contextmanager
def filled(small_folder: Path) -> Iterator[None]:
    filler = small_folder / ".filler"
    with filler.open("wb", buffering=0) as file:
        try:
            for _ in range(4096):
                file.write(bytes(4096))
            raise AssertionError(f"{small_folder} is not small")
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
    try:
        yield
    finally:
        filler.unlink()


def full_mount(life: Life) -> None:
    with small_disk(life.data, 4):
        try:
            life.reach("exec")
            with filled(life.data):
                wait_until("the workload is told", lambda: "No space left" in life.creation.said())
            life.assert_usable()
        finally:
            life.complete("delete")
        life.verify()


def full_state_root(life: Life, phase: str) -> None:
    life.reach(phase)
    with filled(life.state_root):
        outcome = life.begin(phase).finish()
    assert outcome.status == 0 or (phase not in ENDINGS and "no space" in outcome.text.lower()), outcome
    assert_survives(life, phase)


def command_without_descriptors(life: Life, phase: str) -> None:
    life.reach(phase)
    runtime = life.runtime
    # `create` needs most, and its sandbox inherits the limit.
    limit = life.chance.randint(4, 64 if phase == "create" else 12)
    life.runtime = ["prlimit", f"--nofile={limit}", *runtime]
    try:
        if phase != "create":
            told = life.call("state").finish()
            assert told.status != 0 or '"stopped"' not in told.text, (
                f"it has stopped, with {limit} descriptors"
            )
        outcome = life.begin(phase).finish()
    finally:
        life.runtime = runtime
    if phase != "create":
        assert_survives(life, phase)
    elif outcome.status == 0:
        # So few may be left that nothing works, but all must be answered.
        life.begin("start").finish()
        life.begin("exec").finish()
    else:
        assert life.status() == "absent", f"with {limit} descriptors: {outcome}"


def process_without_descriptors(life: Life, role: str, phase: str) -> None:
    life.reach(phase)
    pid = life.processes()[role].pid
    in_use = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = (number for number in itertools.count() if number not in in_use)
    limit = next(itertools.islice(free, life.chance.randint(0, 2), None))
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
    life.begin(phase).finish()
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    life.assert_usable_or_ended()


def replaced_binary(life: Life, phase: str) -> None:
    installed = life.folder / "agentvm"

    def install(version: str) -> None:
        # Each copy lasts, so that its template is built once.
        copy = life.folder.parent / f"agentvm-{version}"
        if not copy.exists():
            shutil.copy(os.environ["AGENTVM_TEST_BINARY"], copy)
        os.link(copy, life.folder / "next")
        os.replace(life.folder / "next", installed)

    install("old")
    life.runtime[0] = installed
    life.reach(phase)
    command = life.begin(phase)
    life.wait_into(phase)
    install("new")
    command.succeed()
    if phase in ENDINGS:
        life.await_end()
    else:
        life.assert_usable()


def racing_commands(life: Life, phase: str) -> None:
    life.reach(phase)
    racers = [phase, *life.chance.choices(PHASES, k=3)]
    commands = [(racer, life.begin(racer)) for racer in racers]
    for racer, command in commands:
        # An exec that a pause overtakes waits for the resume, as under runc.
        if racer != "exec":
            command.finish()
    if set(racers) & set(ENDINGS):
        life.assert_usable_or_ended()
    else:
        life.assert_usable()
    for _, command in commands:
        command.finish()
