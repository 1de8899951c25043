"""What the owner and the guest do in a repository, as shell scripts.

git may refuse any of them, as it would a person. Each then backs out, so that the next one can run.
"""

import random

from trees import Tree

KINDS = ("edit", "create", "rename", "remove", "commit", "branch", "stash", "gc", "rebase", "pull")
SETTLE = "{ git rebase --abort || git merge --abort || git reset -q; }"


def script(kind: str, mark: str, tree: Tree, upstream: str, chance: random.Random) -> str:
    """`mark` is new, and names whatever the script makes: a line, a file, a commit or a branch."""
    files = sorted(path for path in tree if tree[path])
    if not files and kind in ("edit", "rename", "remove"):
        kind = "create"
    file = chance.choice(files) if files else ""
    line = chance.randint(1, len(tree[file])) if files else 0
    folder = chance.choice([".", "src", f"folder-{mark}"])
    choices = {
        "edit": [
            f"sed -i '{line}a {mark}' {file}",
            f"sed -i '{line}c {mark}' {file}",
            f"echo {mark} >>{file}",
        ],
        "create": [f"mkdir -p {folder} && echo {mark} >{folder}/{mark}"],
        "rename": [f"mkdir -p {folder} && mv {file} {folder}/{mark}", f"git mv {file} {mark}"],
        "remove": [f"rm {file}"],
        "commit": [f"git add -A && git commit -q -m {mark}", f"git commit -q -a --amend -m {mark}"],
        "branch": [
            f"git switch -q -c {mark}",
            f"git branch {mark}",
            "git switch -q main",
            "git branch -D mine",
        ],
        "stash": ["git stash -q", "git stash -q -u", f"git stash pop -q || {SETTLE}", "git stash clear"],
        "gc": ["git gc -q", "git reflog expire --expire=now --all && git gc -q --prune=now"],
        "rebase": [f"git rebase -q --autostash {onto} || {SETTLE}" for onto in ("main", "mine")],
        "pull": [
            f"git pull -q --autostash {how} {upstream} main || {SETTLE}"
            for how in ("--rebase", "--no-rebase --no-edit")
        ],
    }
    return chance.choice(choices[kind])
