"""Finds out what a package is made from, for `notices` and `sbom`."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ARCH = os.environ.get("AGENTVM_ARCH", platform.machine())


def cargo(arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments.split(), "--locked"], text=True)


def linked_crates() -> list[dict[str, Any]]:
    """Returns cargo's metadata for each crate in the binary or in guest-init, ours included."""
    tree = cargo("tree --package=agentvm --package=guest-init --edges=normal --prefix=none")
    linked = set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))
    crates = json.loads(cargo(f"metadata --format-version=1 --filter-platform={ARCH}-unknown-linux-gnu"))
    by_version = {(crate["name"], crate["version"]): crate for crate in crates["packages"]}
    return [by_version[key] for key in sorted(linked)]


def debian_version(package: str) -> str:
    """Returns the installed version, or nothing if the package is not installed."""
    query = ["dpkg-query", "--show", "--showformat=${Version}", package]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout


def kernel_version(config: Path) -> str:
    heading = re.search(r"^# Linux/\S+ (\S+) Kernel Configuration$", config.read_text(), re.MULTILINE)
    if not heading:
        sys.exit(f"{config} does not name a Linux version")
    return heading[1]


def kernel_source(version: str) -> str:
    """Names the source exactly. Debian adds patches of its own, so its revision matters too."""
    installed = debian_version("linux-source-6.12")
    if installed.startswith(f"{version}-"):
        return f"Debian's package linux-source-6.12 {installed}"
    print(f"the kernel is not from an installed Debian package of Linux {version}", file=sys.stderr)
    return f"Linux {version}"
