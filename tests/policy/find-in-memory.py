"""Prints the names of those processes whose memory holds a text: find-in-memory.py FILE PID..."""

import contextlib
import os
import sys
from pathlib import Path

BLOCK = 8 << 20
PAGE = 4096
# The top byte of the pagemap's entry for a page that is neither in memory nor in swap.
NOWHERE = bytes(range(0x40))


def holds(pid, text):
    """Reads only the blocks that have a page in memory, since most of a guest's RAM has none."""
    memory, pages = (os.open(f"/proc/{pid}/{name}", os.O_RDONLY) for name in ("mem", "pagemap"))
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        for at in range(start, end, BLOCK) if line.split()[1].startswith("rw") else []:
            size = min(BLOCK + PAGE, end - at)
            top_bytes = os.pread(pages, size // PAGE * 8, at // PAGE * 8)[7::8]
            is_present = top_bytes.strip(NOWHERE)
            with contextlib.suppress(OSError):
                if is_present and text in os.pread(memory, size, at):
                    return True
    return False


wanted = Path(sys.argv[1]).read_bytes().strip()
print(*(Path(f"/proc/{pid}/comm").read_text().strip() for pid in sys.argv[2:] if holds(pid, wanted)))
