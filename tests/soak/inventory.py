"""Checks that containers leave nothing behind."""

import os
import subprocess
import tomllib
from collections import Counter
from pathlib import Path

from sandbox import wait_until

PROGRAM = Path(__file__).parents[1] / "inventory"


class Inventory:
    """What exists now, with all that is in `folders` and in the runtime's data folder."""

    def __init__(self, *folders: Path, but_not: tuple[str, ...] = ()) -> None:
        data = Path(tomllib.loads(Path(os.environ["AGENTVM_CONFIG"]).read_text())["data_dir"])
        data.mkdir(mode=0o700, exist_ok=True)
        self.folders = [data, *folders]
        self.but_not = but_not
        self.before = self.take()

    def take(self) -> set[str]:
        listing = subprocess.run([PROGRAM, *self.folders], capture_output=True, text=True, check=True)
        # Numbered, so that one more process of the same name shows.
        counts = Counter(line for line in listing.stdout.splitlines() if not line.startswith(self.but_not))
        return {f"{line} #{n + 1}" for line, count in counts.items() for n in range(count)}

    def assert_unchanged(self) -> None:
        try:
            wait_until("nothing is left", lambda: self.take() <= self.before)
        except AssertionError:
            left = self.take() - self.before
            # So that only this container is blamed for it.
            self.before |= left
            raise AssertionError(f"left behind: {sorted(left)}") from None
