# find, git status and rm -rf work on 200,000 files while the sandbox may have 1,024 descriptors.
python3 - <<'END'
import os
for folder in range(2000):
    os.makedirs(f"tree/{folder}")
    for file in range(100):
        os.mknod(f"tree/{folder}/{file}")
END
(cd tree && git init -q && git add . && git -c user.name=Dev -c user.email=dev@example.test commit -qm all)
echo changed >tree/7/7
c=$(idle -v "$PWD:/work" -w /work "$DEV")
monitor=$(inspect "$c" .State.Pid)
for pid in "$monitor" $(pgrep --parent "$monitor"); do prlimit --pid "$pid" --nofile=1024; done
engine exec "$c" sh -ec '
    cd tree; find . -name .git -prune -o -type f -print | wc -l; git status --short; cd ..; rm -rf tree'
find . -mindepth 1 | wc -l
