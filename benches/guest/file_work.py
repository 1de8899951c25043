"""Runs inside each subject of the file benchmarks. Writes milliseconds to /work/times.json."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

MODULES = """abc argparse ast asyncio base64 bisect calendar collections concurrent.futures configparser
contextlib csv ctypes dataclasses datetime decimal difflib email.message enum fractions functools glob gzip
hashlib heapq html http.client inspect io ipaddress itertools json logging multiprocessing pathlib pickle
random re shutil socket sqlite3 ssl statistics string subprocess tarfile tempfile typing unittest zipfile"""
STATUS = "git --no-optional-locks -C tree status --porcelain"


def timed(script: str) -> float:
    began = time.perf_counter()
    printed = subprocess.run(script, shell=True, check=True, stdout=subprocess.PIPE).stdout
    if printed:
        raise RuntimeError(f"{script} printed {printed[:200]!r}")
    return round((time.perf_counter() - began) * 1000, 1)


def git() -> dict[str, float]:
    timed("git --version >/dev/null")
    first = timed(STATUS)
    time.sleep(5)
    return {"status": first, "status again": timed(STATUS)}


def tmpfs() -> dict[str, float]:
    timed("cp -a tree /dev/shm && git -C /dev/shm/tree status --porcelain")
    return {"status again": timed(f"cd /dev/shm && {STATUS}")}


def sweep() -> dict[str, float]:
    return {"sweep": timed(f"find tree -name absent && {STATUS} && rm -rf tree")}


def unpack() -> dict[str, float]:
    return {"unpack": timed("tar -xf node_modules.tar && rm -rf node_modules")}


def small() -> dict[str, float]:
    """The first line loads the programs, which is not what is measured."""
    timed("git --version >/dev/null && tar --version >/dev/null && rm -f absent")
    return {
        "first status": timed(STATUS),
        "checkout": timed("git -C tree checkout -q other"),
        "unpack": timed("tar -xf small.tar"),
        "remove": timed("rm -r small"),
    }


def python() -> dict[str, float]:
    # From a copy that this process has not warmed.
    return {
        "python": timed(
            f"PYTHONHOME=/opt/python /opt/python/bin/python3 -c 'import {', '.join(MODULES.split())}'"
        )
    }


def idle() -> dict[str, float]:
    """Two turns of an agent, between which its model thinks."""
    modules = "argparse, asyncio, json, logging, pathlib, subprocess, unittest"
    turn = {
        "status": STATUS,
        "python": f"PYTHONHOME=/opt/python /opt/python/bin/python3 -c 'import {modules}'",
    }
    for script in turn.values():
        timed(script)
    timed("dd if=read-once of=/dev/null bs=1M status=none")
    time.sleep(30)
    return {title: timed(script) for title, script in turn.items()}


def data() -> dict[str, float]:
    write = timed("dd if=/dev/zero of=big bs=1M count=1024 status=none")
    with open("big", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    read = timed("dd if=big of=/dev/null bs=1M status=none")
    os.unlink("big")
    return {"write": write, "read": read}


if __name__ == "__main__":
    os.chdir("/work")
    os.environ["PATH"] = "/usr/bin"
    steps = {step.__name__: step for step in (git, tmpfs, sweep, small, unpack, python, idle, data)}
    times = {title: value for name in sys.argv[1:] for title, value in steps[name]().items()}
    Path("times.json").write_text(json.dumps(times))
