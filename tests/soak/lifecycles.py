"""SOAK_LIVES containers each meet a fault. No command hangs, nothing is left, and no synced file is lost.

SOAK_SEED chooses the order and the moments. SOAK_FAULTS is a pattern for the faults' names.
"""

import itertools
import os
import random
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import faults
from inventory import Inventory
from life import PHASES, Life
from sandbox import size, small_disk

# A sandbox ends with any of these.
VITAL = ["monitor", "machine", "qemu", "broker", "socket relay"]
Fault = tuple[Callable[..., None], tuple[str, ...]]


def every_fault() -> Iterator[Fault]:
    for fault, *choices in [
        (faults.killed_command, PHASES),
        (faults.killed_process, VITAL, PHASES),
        (faults.killed_exec_proxy, PHASES[2:]),
        (faults.killed_oom_reporter, PHASES[1:]),
        (faults.guest_panic,),
        (faults.full_mount,),
        (faults.full_state_root, PHASES),
        (faults.command_without_descriptors, PHASES),
        (faults.process_without_descriptors, VITAL, ["start", "exec", "pause", "delete"]),
        (faults.replaced_binary, PHASES),
        (faults.racing_commands, PHASES),
    ]:
        yield from ((fault, arguments) for arguments in itertools.product(*choices))


def name(fault: Fault) -> str:
    return " ".join([fault[0].__name__, *fault[1]])


def faultless(life: Life) -> None:
    for phase in PHASES:
        life.complete(phase)


def main() -> int:
    count, seed = size("SOAK_LIVES", 1000), size("SOAK_SEED", 1)
    chosen = [fault for fault in every_fault() if re.search(os.environ.get("SOAK_FAULTS", ""), name(fault))]
    assert chosen, "SOAK_FAULTS matches no fault"
    random.Random(seed).shuffle(chosen)
    state_root = Path("/run/soak")
    state_root.mkdir()
    failed = files = 0
    with small_disk(state_root, 1):
        inventory = Inventory(state_root)
        # The first builds the template, and the second shows how long each command takes.
        for _ in range(2):
            with Life("faultless", state_root, random.Random()) as life:
                faultless(life)
        for number, fault in zip(range(1, count + 1), itertools.cycle(chosen)):
            try:
                with Life(f"life-{number}", state_root, random.Random(f"{seed} {number}")) as life:
                    fault[0](life, *fault[1])
                    life.complete("delete")
                    files += life.verify()
                    inventory.assert_unchanged()
            except AssertionError:
                failed += 1
                print(f"FAIL life {number} of seed {seed}: {name(fault)}\n{traceback.format_exc(-3)}")
            if number % 50 == 0:
                print(f"{number} lives, {failed} failed")
    print(f"{min(count, len(chosen))} kinds of fault; {files} synced files were whole")
    print(f"{count - failed} passed, {failed} failed")
    return 1 if failed else 0


sys.exit(main())
