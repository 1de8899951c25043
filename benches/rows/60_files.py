"""Work on files, beside the same guest kernel under QEMU with virtiofsd, and beside runc."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from harness import SUBJECT, Backend, Bundle, Row, Target, benchmark, output
from harness.archive import write_archive
from harness.microvm import microvm

BENCHES = Path(__file__).resolve().parent.parent
PEER = "virtiofsd"
TMPFS = "guest tmpfs"
COMMIT = "git add . && git -c user.name=Dev -c user.email=dev@example.test commit -qm all"
Times = dict[str, float]


class Workspace:
    """The dev image on an overlay, as an engine would have it, and a folder for /work."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp())
        self.root, self.work, upper, spare = (
            self.scratch / name for name in ("root", "work", "upper", "spare")
        )
        for folder in self.root, self.work, upper, spare:
            folder.mkdir()
        layers = f"lowerdir={os.environ['AGENTVM_TEST_IMAGES']}/dev,upperdir={upper},workdir={spare}"
        output("mount", "-t", "overlay", "-o", layers, "overlay", self.root)
        # Or the scratch folder could not be removed.
        weakref.finalize(self, output, "umount", "--lazy", self.root)
        (self.root / "work").mkdir()
        shutil.copy(BENCHES / "guest/file_work.py", self.root)

    def use_tmpfs(self) -> None:
        """The lab's ext4 has no journal, and is slow to reuse inodes."""
        output("mount", "-t", "tmpfs", "tmpfs", self.work)
        weakref.finalize(self, output, "umount", "--lazy", self.work)

    def add_repository(self, files: int) -> None:
        tree = self.work / "tree"
        for folder in range(files // 100):
            (tree / f"folder{folder}").mkdir(parents=True)
            for file in range(100):
                os.mknod(tree / f"folder{folder}/file{file}")
        # Files as young as the index would be read again by every status.
        time.sleep(1)
        self.git(f"git init -q -b main && {COMMIT}")

    def add_branch(self, files: int) -> None:
        """Makes the branch `other`, in which that many files differ, and packs it as a clone would be."""
        self.git("git checkout -q -b other")
        for number in range(files):
            (self.work / f"tree/folder{number // 100}/file{number % 100}").write_text(f"{number}\n" * 200)
        self.git(f"{COMMIT} && git gc -q")

    def git(self, script: str) -> None:
        self.in_container("runc", "sh", "-c", f"cd /work/tree && {script}")

    def copy_python(self) -> None:
        copy = "mkdir -p /opt/python/bin /opt/python/lib; cp /usr/bin/python3 /opt/python/bin"
        self.in_container("runc", "sh", "-ec", f"{copy}; cp -a /usr/lib/python3.* /opt/python/lib")

    def in_container(self, runtime: str, *args: str) -> None:
        bundle = Bundle(*args)
        config = json.loads((bundle.path / "config.json").read_text())
        config["root"] = {"path": str(self.root)}
        for held in config["process"]["capabilities"].values():
            held += ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID"]
        config["mounts"].append({"destination": "/work", "source": str(self.work), "options": ["rbind"]})
        (bundle.path / "config.json").write_text(json.dumps(config))
        output(*bundle.run_command(runtime))

    def under_virtiofsd(self, *args: str) -> None:
        """With our vCPUs and memory. The rootfs and /work are a device each."""
        shutil.copy(Bundle().rootfs / "bin/busybox", self.root)
        mounts = "for m in 'devtmpfs dev' 'proc proc' 'virtiofs work'; do /busybox mount -t $m /${m#* }; done"
        (self.root / "init").write_text(
            f"#!/busybox sh\n{mounts}\n{' '.join(args)} &>/log </dev/null\nreboot -f\n"
        )
        (self.root / "init").chmod(0o755)
        qemu = microvm("root=root", "rootfstype=virtiofs", "rw", "init=/init", shares_memory=True)
        servers = []
        try:
            for folder in self.root, self.work:
                tag, socket = folder.name, Path(tempfile.mkdtemp()) / "socket"
                options = ["--cache=auto", "--xattr", "--posix-acl", "--sandbox=none", "--log-level=error"]
                paths = [f"--socket-path={socket}", f"--shared-dir={folder}"]
                servers.append(subprocess.Popen(["/usr/libexec/virtiofsd", *options, *paths]))
                while not socket.exists() and servers[-1].poll() is None:
                    time.sleep(0.01)
                qemu += ["-chardev", f"socket,id={tag},path={socket}"]
                qemu += ["-device", f"vhost-user-fs-device,chardev={tag},tag={tag},queue-size=1024"]
            output(*qemu)
            if log := (self.root / "log").read_text():
                raise RuntimeError(f"under {PEER}: {log[-500:]}")
        finally:
            for server in servers:
                server.kill()
                server.wait()

    def measure(self, subject: str, *steps: str) -> Times:
        args = ("/usr/bin/python3", "/file_work.py", *steps)
        if subject == PEER:
            self.under_virtiofsd(*args)
        else:
            self.in_container(subject, *args)
        times: Times = json.loads((self.work / "times.json").read_text())
        (self.work / "times.json").unlink()
        return times

    def compare(self, *steps: str) -> dict[str, dict[str, list[float]]]:
        """Each title's samples. runc goes first, and fills the host's cache for the others."""
        times = {subject: self.measure(subject, *steps) for subject in ("runc", PEER, SUBJECT)}
        return {title: {name: [times[name][title]] for name in reversed(times)} for title in times[SUBJECT]}


@benchmark("kvm")
def files_git(_: Backend) -> Iterator[Row]:
    space = Workspace()
    space.add_repository(20_000)
    samples = space.compare("git")
    again = samples["status again"] | {TMPFS: [space.measure(SUBJECT, "tmpfs")["status again"]]}
    targets = [Target(0.5, peer=PEER), Target(goal=1.2, peer=TMPFS)]
    yield Row("`git status` on 20,000 files, again after 5 s", "ms", again, targets)
    yield Row("The same, first time", "ms", samples["status"], [Target(1, 0.5, PEER)])


@benchmark("emulator")
def files_scale(_: Backend) -> Iterator[Row]:
    def sweep(files: int) -> list[float]:
        space = Workspace()
        space.add_repository(files)
        return [space.measure(SUBJECT, "sweep")["sweep"]]

    samples = {SUBJECT: sweep(200_000), "a tenth as many": sweep(20_000)}
    title = "`find`, `git status` and `rm -rf` on 200,000 files"
    yield Row(title, "ms", samples, [Target(12, 10, "a tenth as many")])


@benchmark("kvm")
def files_packages(_: Backend) -> Iterator[Row]:
    space = Workspace()
    prepared = output(BENCHES.parent / "tests/files/prepare", "packages").strip()
    shutil.copy(Path(prepared, "node_modules.tar"), space.work)
    space.copy_python()
    samples = space.compare("python", "unpack")
    yield Row("Unpacking and removing a `node_modules`", "ms", samples["unpack"], [Target(1, 0.5, PEER)])
    yield Row("Starting Python and importing 50 modules", "ms", samples["python"], [Target(0.8, 0.5, PEER)])


@benchmark("kvm")
def files_small(_: Backend) -> Iterator[Row]:
    space = Workspace()
    space.use_tmpfs()
    space.add_repository(2100)
    space.add_branch(900)
    write_archive(space.work / "small.tar", "small", 3000)

    def measure(name: str) -> Times:
        # The second status finds the files older than the index, as in a project that has been left.
        space.git("git checkout -q main && sleep 1 && git status >/dev/null")
        return space.measure(name, "small")

    rounds = [{name: measure(name) for name in (SUBJECT, "runc")} for _ in range(3)]
    for step, title, must, goal in (
        ("unpack", "Unpacking 3,000 small files", 20, 5),
        ("remove", "Removing those 3,000", 20, 5),
        ("checkout", "`git checkout` of 900 files", 10, 3),
        ("first status", "First `git status` on 2,100 files", 5, 2),
    ):
        samples = {name: [times[name][step] for times in rounds] for name in rounds[0]}
        yield Row(title, "ms", samples, [Target(must, goal, "runc")])


@benchmark("kvm")
def files_idle(_: Backend) -> Iterator[Row]:
    space = Workspace()
    space.use_tmpfs()
    space.add_repository(2100)
    space.copy_python()
    (space.work / "read-once").write_bytes(bytes(32 << 20))
    rounds = [{name: space.measure(name, "idle") for name in (SUBJECT, "runc")} for _ in range(3)]
    for step, title, must in (
        ("status", "`git status` on 2,100 files again, after reading 32 MiB and idling 30 s", 1.5),
        ("python", "Python importing seven modules again, after that pause", 1.2),
    ):
        samples = {name: [times[name][step] for times in rounds] for name in rounds[0]}
        yield Row(title, "ms", samples, [Target(must, 1, "runc")])


@benchmark("kvm")
def files_data(_: Backend) -> Iterator[Row]:
    samples = Workspace().compare("data")
    yield Row("Writing 1 GiB", "ms", samples["write"], [Target(1, 0.7, PEER)])
    yield Row("Reading 1 GiB", "ms", samples["read"], [Target(1, 0.7, PEER)])
