"""A sandbox's host processes, found through its cgroup, and what they hold."""

import contextlib
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

# Those of a container with a mount and a memory limit, on the emulator.
CREW = {"monitor", "machine", "qemu", "broker", "socket relay", "OOM reporter"}
ROLES_BY_NAME = {"agentvm-broker": "broker", "agentvm-sockets": "socket relay", "agentvm-oom": "OOM reporter"}


@dataclass(frozen=True)
class Process:
    pid: int

    def read(self, name: str) -> str:
        return Path(f"/proc/{self.pid}/{name}").read_text()

    def field(self, key: str) -> list[str]:
        return next(line for line in self.read("status").splitlines() if line.startswith(key)).split()[1:]

    def role(self) -> str:
        pids, name = self.field("NSpid:"), self.field("Name:")[0]
        if name in ROLES_BY_NAME:
            return ROLES_BY_NAME[name]
        if len(pids) == 1:
            return "exec proxy"
        if pids[-1] == "1":
            return "monitor"
        return "qemu" if name.startswith("qemu") else "machine"

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def threads(self) -> int:
        return int(self.field("Threads:")[0])

    def own_kibibytes(self) -> int:
        """Its anonymous memory, less QEMU's buffer of translated code, which has a fixed size."""
        mappings = re.findall(r"^\w+-\w+ (\S+) .*?^Anonymous: +(\d+)", self.read("smaps"), re.M | re.S)
        return sum(int(kibibytes) for rights, kibibytes in mappings if "x" not in rights)

    def kill(self, how: signal.Signals = signal.SIGKILL) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, how)


def pids(cgroup: str) -> list[int]:
    root = Path("/sys/fs/cgroup")
    hierarchy = root / "pids" if (root / "pids").is_dir() else root
    try:
        return [int(pid) for pid in (hierarchy / cgroup / "cgroup.procs").read_text().split()]
    except OSError:
        return []


def by_role(cgroup: str) -> dict[str, Process]:
    found = {}
    for process in map(Process, pids(cgroup)):
        # It may end while we look.
        with contextlib.suppress(OSError):
            found[process.role()] = process
    return found
