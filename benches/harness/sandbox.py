"""Bundles and containers with no engine, and what a container's host processes cost."""

import functools
import itertools
import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any, Self

from harness.timing import Argument, output, timed

MIB = 1 << 20
SUBJECT = "agentvm"
PEERS = ("runc", "crun", "runsc")
_numbers = itertools.count(2)


def command(runtime: str) -> list[Argument]:
    # runsc would take the namespace's addresses for good, so it runs without: that favours it.
    return [runtime, "--network=none"] if runtime == "runsc" else [runtime]


@functools.cache
def _shared() -> tuple[Path, str]:
    """Makes the bridge and the rootfs once. Returns the rootfs, and runc's sample config.json."""
    output(
        "ip",
        "-batch",
        "-",
        stdin="link add bench type bridge\naddr add 192.0.2.1/24 dev bench\nlink set bench up",
    )
    folder = Path(tempfile.mkdtemp())
    output("cp", "-a", Path(os.environ["AGENTVM_TEST_IMAGES"], "busybox"), folder / "rootfs")
    output("runc", "spec", "--bundle", folder)
    return folder / "rootfs", (folder / "config.json").read_text()


def _join_bridge(name: str, number: int) -> str:
    """Makes a network namespace such as an engine would, and returns its path."""
    outside = [
        f"netns add {name}",
        f"link add {name} type veth peer name eth0 netns {name}",
        f"link set {name} master bench up",
    ]
    inside = [
        f"addr add 192.0.2.{number}/24 dev eth0",
        # IPv6 would chatter on the bridge, and wake the idle sandboxes.
        "link set eth0 addrgenmode none",
        "link set eth0 up",
        "link set lo up",
        "route add default via 192.0.2.1",
    ]
    output("ip", "-batch", "-", stdin="\n".join(outside))
    output("ip", "-netns", name, "-batch", "-", stdin="\n".join(inside))
    return f"/run/netns/{name}"


class Bundle:
    """busybox running `args`, in runc's sample configuration, on a bridge network and with no limits."""

    def __init__(self, *args: str, open_files: int = 1024) -> None:
        self.rootfs, sample = _shared()
        number = next(_numbers)
        self.name = f"bench{number}"
        self.address = f"192.0.2.{number}"
        self.path = Path(tempfile.mkdtemp())
        config: dict[str, Any] = json.loads(sample)
        config["root"]["path"] = str(self.rootfs)
        config["process"] |= {"terminal": False, "args": args}
        config["process"]["rlimits"] = [{"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files}]
        config["linux"]["cgroupsPath"] = f"/{self.name}"
        for namespace in config["linux"]["namespaces"]:
            if namespace["type"] == "network":
                namespace["path"] = _join_bridge(self.name, number)
        (self.path / "config.json").write_text(json.dumps(config))

    def limit_memory(self, limit: int) -> None:
        config = json.loads((self.path / "config.json").read_text())
        config["linux"]["resources"]["memory"] = {"limit": limit}
        (self.path / "config.json").write_text(json.dumps(config))

    def run_command(self, runtime: str, *flags: Argument) -> list[Argument]:
        return [*command(runtime), *flags, "run", "--bundle", self.path, self.name]

    def time_run(self, runtime: str, *flags: Argument) -> float:
        return timed(*self.run_command(runtime, *flags))

    def processes(self) -> list[Path]:
        """The /proc folders of the host processes in its cgroup."""
        root = Path("/sys/fs/cgroup")
        cgroup = (root / "pids" if (root / "pids").is_dir() else root) / self.name
        found = [
            Path("/proc", pid) for file in cgroup.rglob("cgroup.procs") for pid in file.read_text().split()
        ]
        if not found:
            raise RuntimeError(f"{cgroup} holds no process")
        return found

    def memory(self) -> float:
        """PSS and page tables, in MiB."""
        return (
            sum(
                kibibytes(process / "smaps_rollup", "Pss") + kibibytes(process / "status", "VmPTE")
                for process in self.processes()
            )
            / 1024
        )


class Sandbox:
    """A container that only waits, for the length of a `with` block."""

    def __init__(self, runtime: str = SUBJECT, bundle: Bundle | None = None) -> None:
        self.runtime = runtime
        self.bundle = bundle or Bundle("sleep", "86400")

    def __enter__(self) -> Self:
        output(*command(self.runtime), "run", "--detach", "--bundle", self.bundle.path, self.bundle.name)
        return self

    def __exit__(self, *_: object) -> None:
        output(*command(self.runtime), "delete", "--force", self.bundle.name)

    def exec_command(self, *args: str) -> list[Argument]:
        return [*command(self.runtime), "exec", self.bundle.name, *args]


def _wrapper(binary: Argument, config_text: str, *flags: str) -> str:
    folder = Path(tempfile.mkdtemp())
    config, program = folder / "config.toml", folder / "agentvm"
    config.write_text(config_text)
    words = shlex.join([str(binary), "--config", str(config), *flags])
    program.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    program.chmod(0o755)
    return str(program)


def with_profile(keys: str) -> str:
    """A program that runs as agentvm under a new profile, which has these lines of TOML."""
    config = f"{Path(os.environ['AGENTVM_CONFIG']).read_text()}[profiles.bench]\n{keys}\n"
    return _wrapper(os.environ["AGENTVM_TEST_BINARY"], config, "--profile", "bench")


def with_config(binary: Path | None = None, **keys: str) -> str:
    """A program that runs as agentvm, or as `binary`, with other values for these settings."""
    lines = Path(os.environ["AGENTVM_CONFIG"]).read_text().splitlines()
    kept = [line for line in lines if line.partition(" ")[0] not in keys]
    changed = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    return _wrapper(binary or os.environ["AGENTVM_TEST_BINARY"], "\n".join([*changed, *kept, ""]))


def kibibytes(file: Path, key: str) -> int:
    """The value of a line such as "Pss: 12 kB". A kernel thread has no such lines."""
    found = re.search(rf"^{key}:\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
