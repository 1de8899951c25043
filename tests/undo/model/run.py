"""Interleaves the work of an owner and a guest with review's commands, and checks each step.

usage: run.py SEED STEPS, from a case that has ./project, ./upstream and the container $TAG

- Only the owner changes the owner's `.git`, apart from new objects and agentvm's branches. fsck is clean.
- Only the owner and `accept` change the owner's files. `accept` adds and removes only lines that the
  guest itself added or removed and that the last diff showed, so it loses no edit of the owner's.
- Only the guest, `discard`, `refresh` and `rewind` change the guest's files while it has edits.
- A whole `accept` brings all that was shown, and the guest's last commit.
"""

import os
import random
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import work
from trees import (
    LIST_TREE,
    Change,
    Tree,
    changed_paths,
    git_files,
    lines_of,
    parse_patch,
    parse_tree,
    read_tree,
)

ENGINE, NAME = os.environ["ENGINE"], os.environ["TAG"]
PROJECT, UPSTREAM = Path("project").resolve(), Path("upstream").resolve()
LIMIT = 30 * int(os.environ["SLOW"])


class Model:
    def __init__(self, seed: int) -> None:
        self.chance = random.Random(seed)
        self.log: list[str] = []
        self.number = 0
        self.owner, self.owner_git = read_tree(PROJECT), git_files(PROJECT)
        self.guest = self.owner
        # All that the guest has ever done.
        self.done = Change()
        # What the last diff showed, if there has been one since the last complete accept.
        self.shown: Change | None = None
        self.snapshots: dict[str, Tree] = {}
        # The guest's paths that have been changed from outside, which a rewind may leave as they are.
        self.outside: set[str] = set()
        self.ever_owned = lines_of(self.owner)
        self.accepted = 0

    def run(self, *command: str, statuses: tuple[int, ...] = (0,)) -> "subprocess.CompletedProcess[str]":
        ran = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT, check=False)
        assert ran.returncode in statuses, f"{command}: status {ran.returncode}\n{ran.stdout}{ran.stderr}"
        return ran

    def agentvm(
        self, verb: str, *words: str, statuses: tuple[int, ...] = (0,)
    ) -> "subprocess.CompletedProcess[str]":
        self.log.append(" ".join(["  agentvm", verb, "NAME", *words]))
        ran = self.run("agentvm", verb, NAME, *words, statuses=statuses)
        self.log[-1] += f"  # status {ran.returncode}"
        return ran

    def in_guest(self, script: str) -> str:
        return self.run(ENGINE, "exec", NAME, "sh", "-c", f"{script}; true").stdout

    def guest_tree(self) -> Tree:
        return parse_tree(self.in_guest(LIST_TREE))

    def look_again(self) -> Tree:
        """After a command that changes the guest's files. Returns them as they were."""
        before, self.guest = self.guest, self.guest_tree()
        self.outside |= changed_paths(before, self.guest)
        return before

    def script(self, who: str, kind: str, tree: Tree) -> str:
        self.number += 1
        mark = f"{who}-{self.number}"
        if kind == "pull":
            (UPSTREAM / f"pulled-{self.number}").write_text(f"pulled-{self.number}\n")
            self.run("sh", "-ec", f"cd {UPSTREAM}; git add -A; git commit -q -m pulled-{self.number}")
        script = work.script(kind, mark, tree, str(UPSTREAM), self.chance)
        self.log.append(f"  {who}: {script}")
        return script

    def owner_works(self, kind: str) -> None:
        self.run("sh", "-c", f"cd {PROJECT} && {{ {self.script('owner', kind, self.owner)}; }}; true")
        self.owner, self.owner_git = read_tree(PROJECT), git_files(PROJECT)

    def guest_works(self, kind: str) -> None:
        script = self.script("guest", kind, self.guest)
        listings = self.in_guest(f"{LIST_TREE}; echo /; {{ {script}; }} >&2; {LIST_TREE}").split("/\n")
        before, after = map(parse_tree, listings)
        same("the guest's files", self.guest, before)
        self.done.include(before, after)
        self.guest = after

    def diff(self) -> None:
        self.shown = parse_patch(self.agentvm("diff").stdout, self.guest)

    def accept(self, *words: str) -> list[str]:
        """Returns the paths in conflict."""
        ran = self.agentvm("accept", *words, statuses=(0, 1))
        conflicts = [row.split()[1] for row in ran.stdout.splitlines() if row.startswith("conflict ")]
        assert conflicts or "accepted " in ran.stdout, f"accept failed: {ran.stderr}"
        if not conflicts:
            self.check_arrivals()
        if ran.returncode == 0 and not words:
            self.shown = None
        return conflicts

    def check_arrivals(self) -> None:
        now = read_tree(PROJECT)
        paths = changed_paths(self.owner, now)
        arrived, lost = lines_of(now) - lines_of(self.owner), lines_of(self.owner) - lines_of(now)
        for what, allowed in ("the guest did", self.done), ("diff showed", self.shown or self.done):
            extra = paths - allowed.paths, arrived - allowed.added, lost - allowed.removed
            assert not any(extra), f"accept changed, added and removed more than {what}: {extra}"
        self.accepted += len(paths)
        self.owner = now

    def accept_one(self) -> None:
        self.diff()
        if self.shown and self.shown.paths:
            self.accept(self.chance.choice(sorted(self.shown.paths)))

    def accept_late(self) -> None:
        self.diff()
        self.guest_works(self.chance.choice(["edit", "create", "rename", "remove"]))
        self.accept()

    def accept_all(self) -> None:
        """As an owner would: reads the diff, accepts it, and gives up the guest's side of any conflict."""
        self.diff()
        if conflicts := self.accept():
            self.discard(*conflicts)
            self.diff()
            assert not self.accept(), "discarding the conflicts left some"
        assert self.shown is None, "accept held back what diff had just shown"

    def accept_whole(self) -> None:
        self.guest_works("edit")
        self.diff()
        shown = self.shown or Change()
        if self.accept():
            return self.accept_all()
        missing = shown.added - shown.removed - lines_of(self.owner)
        assert self.shown is None and not missing, f"accept held back what diff had just shown: {missing}"

    def accept_branch(self) -> None:
        self.guest_works("commit")
        self.diff()
        self.agentvm("accept", "--branch")
        head, subject = self.in_guest("git log -1 --format='%H %s'").split(maxsplit=1)
        if subject.startswith(f"guest-{self.number}\n"):
            self.run("git", "-C", str(PROJECT), "cat-file", "-e", head)
        self.diff()

    def accept_undone(self) -> None:
        self.guest_works("create")
        self.diff()
        before = self.owner
        if not self.accept() and self.owner != before:
            self.agentvm("accept", "--undo")
            self.owner = before
            self.diff()

    def kill(self, verb: str) -> None:
        delay = f"{self.chance.uniform(0.005, 0.3):.3f}"
        self.log.append(f"  timeout -s KILL {delay} agentvm {verb} NAME")
        self.run("timeout", "-s", "KILL", delay, "agentvm", verb, NAME, statuses=(0, 1, -9, 137))

    def accept_killed(self) -> None:
        self.guest_works("rename")
        self.diff()
        self.kill("accept")
        self.accept()

    def discard(self, *paths: str) -> None:
        self.agentvm("discard", *paths)
        before = self.look_again()
        for path in paths or changed_paths(before, self.guest):
            assert self.guest.get(path) == self.owner.get(path), f"discard left {path} unlike the owner's"
        others = changed_paths(before, self.guest) - set(paths)
        # Either name of a renamed file may stand for both.
        assert not paths or len(others) <= len(paths), f"discard changed {others} too"

    def discard_all(self) -> None:
        if self.chance.random() < 0.5:
            self.kill("discard")
        self.discard()
        self.diff()
        assert self.shown == Change(), f"discard left {self.shown}"

    def refresh(self) -> None:
        ran = self.agentvm("refresh", statuses=(0, 1))
        assert ran.returncode == 0 or "conflict" in ran.stdout, f"refresh failed: {ran.stderr}"
        self.look_again()

    def snapshot(self) -> None:
        self.snapshots[self.agentvm("snapshot").stdout.strip()] = self.guest

    def rewind(self) -> None:
        if not self.snapshots:
            return self.snapshot()
        label = self.chance.choice(sorted(self.snapshots))
        self.agentvm("rewind", "--force", label)
        self.guest = self.guest_tree()
        for path in changed_paths(self.snapshots[label], self.guest) - self.outside:
            raise AssertionError(f"rewind left {path} as {self.guest.get(path)}")

    def restart(self, *stop: str) -> None:
        self.log.append(f"  {ENGINE} {' '.join(stop)} NAME; {ENGINE} start NAME")
        for words in stop, ("wait",), ("start",):
            self.run(ENGINE, *words, NAME)
        before = self.look_again()
        # A start with no edits left takes the owner's files.
        has_edits = lines_of(before) & self.done.added - self.ever_owned
        if has_edits or self.guest != self.owner:
            same("the guest's files", before, self.guest)

    def check(self) -> None:
        same("the owner's files", self.owner, read_tree(PROJECT))
        same("the owner's .git", self.owner_git, git_files(PROJECT))
        self.ever_owned |= lines_of(self.owner)
        fsck = self.run("git", "-C", str(PROJECT), "fsck", "--strict", "--no-dangling")
        assert not fsck.stdout + fsck.stderr, f"git fsck: {fsck.stdout}{fsck.stderr}"

    def finish(self) -> None:
        self.accept_all()
        self.diff()
        assert self.shown == Change(), f"accept left {self.shown}"
        fsck = self.in_guest("git fsck --no-dangling 2>&1")
        assert not fsck, f"git fsck in the guest: {fsck}"
        assert self.accepted, "no step brought the owner anything"

    def steps(self, count: int) -> list[Callable[[], object]]:
        """Every kind of step comes once before any comes again."""
        kinds = [*work.KINDS, "edit", "edit", "commit"]
        deck: list[Callable[[], object]] = [
            *(partial(side, kind) for side in (self.owner_works, self.guest_works) for kind in kinds),
            *(self.diff, self.accept, self.accept_one, self.accept_late, self.accept_whole),
            *(self.accept_branch, self.accept_undone, self.accept_killed),
            *(self.discard_all, self.refresh, self.snapshot, self.rewind, self.rewind),
            *(partial(self.restart, "stop", "-t", "0"), partial(self.restart, "kill")),
        ]
        steps: list[Callable[[], object]] = []
        while len(steps) < count:
            steps += self.chance.sample(deck, len(deck))
        return [*steps[:count], self.finish]


def same(what: str, expected: dict, found: dict) -> None:
    paths = sorted(changed_paths(expected, found))
    assert not paths, f"{what} changed: " + "; ".join(
        f"{path} from {expected.get(path)} to {found.get(path)}" for path in paths
    )


def main(seed: int, count: int) -> int:
    model = Model(seed)
    try:
        for number, step in enumerate(model.steps(count), 1):
            model.log.append(f"step {number}")
            step()
            model.check()
    except (AssertionError, subprocess.TimeoutExpired) as error:
        print(*model.log, f"seed {seed} failed: {error}", sep="\n")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
