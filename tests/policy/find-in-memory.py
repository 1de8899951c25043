"""Prints the names of those processes whose memory holds a text: find-in-memory.py FILE PID..."""

import contextlib
import os
import re
import sys
from pathlib import Path

BLOCK = 64 << 20
PAGE = 4096
# The top bytes of the pagemap's entries for a run of pages that are in memory or in swap.
PRESENT = re.compile(rb"[\x40-\xff]+")


def holds(pid, text):
    """Reads only the pages that exist, since reading the rest of a guest's RAM would allocate it."""
    memory, pages = (os.open(f"/proc/{pid}/{name}", os.O_RDONLY) for name in ("mem", "pagemap"))
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        for at in range(start, end, BLOCK) if line.split()[1].startswith("rw") else []:
            size = min(BLOCK + PAGE, end - at)
            for run in PRESENT.finditer(os.pread(pages, size // PAGE * 8, at // PAGE * 8)[7::8]):
                with contextlib.suppress(OSError):
                    if text in os.pread(memory, len(run[0]) * PAGE, at + run.start() * PAGE):
                        return True
    return False


wanted = Path(sys.argv[1]).read_bytes().strip()
print(*(Path(f"/proc/{pid}/comm").read_text().strip() for pid in sys.argv[2:] if holds(pid, wanted)))
