"""Trees of text files as the model sees them, and the patches that `diff` prints of them."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

# Each file's lines. No two edits add the same line, so a line tells whose work it is.
Tree = dict[str, list[str]]
# Prints the current folder's tree for `parse_tree`. The empty files come last, as bare names.
LIST_TREE = "grep -r --exclude-dir=.git ''; grep -rL --exclude-dir=.git ''"


def parse_tree(listing: str) -> Tree:
    tree: Tree = {}
    for row in listing.splitlines():
        path, colon, line = row.partition(":")
        tree.setdefault(path, []).extend([line] if colon else [])
    return tree


def read_tree(top: Path) -> Tree:
    paths = (path.relative_to(top) for path in top.rglob("*") if path.is_file())
    return {str(path): (top / path).read_text().splitlines() for path in paths if path.parts[0] != ".git"}


def lines_of(tree: Tree) -> set[str]:
    return {line for lines in tree.values() for line in lines}


def changed_paths(old: Tree, new: Tree) -> set[str]:
    return {path for path in old.keys() | new.keys() if old.get(path) != new.get(path)}


def git_files(top: Path) -> dict[str, str]:
    """The sum of each file in `.git`, but for the objects and agentvm's branches."""
    paths = (str(path.relative_to(top)) for path in (top / ".git").rglob("*") if path.is_file())
    return {
        path: hashlib.sha256((top / path).read_bytes()).hexdigest()
        for path in paths
        if not path.startswith((".git/objects/", ".git/refs/heads/agentvm/", ".git/logs/refs/heads/agentvm/"))
    }


@dataclass
class Change:
    """The paths that something changes, and the lines that it adds and removes."""

    paths: set[str] = field(default_factory=set)
    added: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)

    def include(self, old: Tree, new: Tree) -> None:
        for path in changed_paths(old, new):
            before, after = set(old.get(path, [])), set(new.get(path, []))
            self.paths.add(path)
            self.added |= after - before
            self.removed |= before - after


def parse_patch(patch: str, guest: Tree) -> Change:
    """What the patch shows. A renamed file counts as shown whole, with the lines that it has in `guest`."""
    shown = Change()
    for row in patch.splitlines():
        if found := re.fullmatch(r"diff --git a/(\S+) b/(\S+)", row):
            shown.paths |= {found[1], found[2]}
        elif row.startswith("rename to "):
            lines = set(guest.get(row.removeprefix("rename to "), []))
            shown.added |= lines
            shown.removed |= lines
        elif row.startswith("+") and not row.startswith("+++ "):
            shown.added.add(row[1:])
        elif row.startswith("-") and not row.startswith("--- "):
            shown.removed.add(row[1:])
    return shown
