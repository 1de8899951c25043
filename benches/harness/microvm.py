"""The peer that runs our guest kernel under QEMU's microvm machine, on KVM."""

import os
import re
from pathlib import Path

from harness.sandbox import SUBJECT, Bundle
from harness.timing import output

# The first three describe our own machine. Without `panic`, a failed boot cannot pass for a quick one.
LEFT_OUT = ("virtio_mmio.", "elastic.", "rdinit=", "panic=")


def microvm(*arguments: str, memory_mib: int | None = None, shares_memory: bool = False) -> list[str]:
    """QEMU's command, with the vCPUs, memory and kernel arguments of a container, and then `arguments`."""
    probe = Bundle("sh", "-c", "nproc; awk '/MemTotal/ { print $2 }' /proc/meminfo; cat /proc/cmdline")
    cpus, usable_kib, *ours = output(*probe.run_command(SUBJECT)).split()
    memory = f"{memory_mib or int(usable_kib) >> 10}M"
    kernel = re.findall(r'kernel = "(.*)"', Path(os.environ["AGENTVM_CONFIG"]).read_text())[0]
    shared = ["-object", f"memory-backend-memfd,id=ram,size={memory},share=on", "-M", "memory-backend=ram"]
    return [
        *("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
        *("-machine", "microvm,acpi=off,isa-serial=off", "-accel", "kvm", "-cpu", "host"),
        *("-smp", cpus, "-m", memory, *(shared if shares_memory else [])),
        *("-global", "virtio-mmio.force-legacy=false", "-kernel", kernel),
        *("-append", " ".join([*(word for word in ours if not word.startswith(LEFT_OUT)), *arguments])),
    ]
