"""How long a container takes to start, and what one start does."""

import os
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import PEERS, ROUNDS, SUBJECT, Backend, Bundle, Row, Target, benchmark, interleave, output, timed
from harness.microvm import microvm


@benchmark("emulator", "kvm", "arm64")
def start(backend: Backend) -> Iterator[Row]:
    bundle = Bundle("true")
    samples = interleave(
        ROUNDS[backend], {runtime: partial(bundle.time_run, runtime) for runtime in (SUBJECT, *PEERS)}
    )
    targets = {
        "kvm": [Target(1, peer="runc"), Target(1, peer="runsc"), Target(2.5, 1.5, "crun")],
        "arm64": [Target(1, peer="runc")],
    }
    title = "Bundle running `true`, `run` to exit"
    yield Row(title, "ms", samples, targets.get(backend, []), plot=backend != "arm64")


@benchmark("kvm")
def cold_start(_: Backend) -> Iterator[Row]:
    """QEMU boots the same kernel, with the same size and arguments, into an init that ends it at once."""
    scratch = Path(tempfile.mkdtemp())
    config = Path(os.environ["AGENTVM_CONFIG"]).read_text()
    (scratch / "cold.toml").write_text(config.replace("templates = true", "templates = false"))
    bundle = Bundle("true")
    archive = "cd $0 && printf 'bin\\nbin/busybox\\n' | bin/busybox cpio -o -H newc >$1"
    output("sh", "-c", archive, bundle.rootfs, scratch / "initramfs")
    qemu = [*microvm("rdinit=/bin/busybox", "--", "reboot", "-f"), "-initrd", f"{scratch}/initramfs"]
    ours = partial(bundle.time_run, SUBJECT, "--config", scratch / "cold.toml")
    samples = interleave(3, {SUBJECT: ours, "QEMU microvm": partial(timed, *qemu)})
    yield Row("The same without a template", "ms", samples, [Target(0.6, 0.4, "QEMU microvm")])


def file_port() -> int:
    """The I/O port through which the guest notifies the virtio-fs device."""
    arguments = output(*Bundle("cat", "/proc/cmdline").run_command(SUBJECT))
    return int(re.findall(r"virtio_mmio\.fs_port=(\d+)", arguments)[0])


@benchmark("kvm")
def counts(_: Backend) -> Iterator[Row]:
    """Counts do not depend on how fast the host is. perf follows every process that the runtime starts."""
    output("mount", "-t", "tracefs", "tracefs", "/sys/kernel/tracing")
    anyone = {"page-faults": "Host page faults", "raw_syscalls:sys_enter": "Host system calls"}
    ours = {
        "kvm:kvm_exit": "VM exits",
        "kvm:kvm_page_fault": "Guest memory faults",
        "kvm:kvm_pio": "File requests",
    }
    events = [f"--event={event}" for event in anyone | ours] + [f"--filter=port == {file_port()}"]
    bundle = Bundle("true")
    report = Path(tempfile.mkdtemp()) / "perf"
    samples: dict[str, dict[str, list[float]]] = {event: {} for event in ours | anyone}
    for runtime in (SUBJECT, SUBJECT, SUBJECT, *PEERS):
        output(
            "perf",
            "stat",
            "--field-separator=,",
            "--output",
            report,
            *events,
            "--",
            *bundle.run_command(runtime),
        )
        for count, event in re.findall(r"^(\d+),,([^,]+)", report.read_text(), re.MULTILINE):
            if runtime == SUBJECT or event in anyone:
                samples[event].setdefault(runtime, []).append(int(count))
    for event, title in (ours | anyone).items():
        yield Row(f"{title} in one `run` of `true`", "", samples[event])
