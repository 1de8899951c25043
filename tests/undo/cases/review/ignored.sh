# Ignored files are summed up, and accepted only when asked for. Only the base's rules count.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
mkdir -p project/node_modules/{edited,moved/lib,removed/lib,unseen}
for file in edited/a moved/lib/b removed/lib/c unseen/d; do echo "$file" >"project/node_modules/$file"; done
echo tracked >project/tracked.log
owner add --force tracked.log
agent "$BUSYBOX"
inside 'echo guest | tee -a README tracked.log build.log node_modules/edited/a >/dev/null
    mkdir node_modules/new; for n in 1 2 3; do seq 1000 >node_modules/new/$n; done'
reviewed
echo "lines in the patch: $(wc -l <./patch), about ignored files: $(grep -c ignored stderr)"
agentvm diff --json "$TAG" | python3 -c 'import json, sys; print(json.load(sys.stdin)["ignored"], "ignored")'
accept
show tracked.log build.log node_modules/edited/a

inside 'echo sly >>.gitignore; echo "*" >src/.gitignore; mkdir -p .git/info; echo excluded >>.git/info/exclude
    echo 1 >sly; echo 2 >src/covered; echo 3 >excluded'
changes
changes --ignored '*.log' node_modules/edited
accept build.log
discard
inside 'ls node_modules | xargs; cat node_modules/edited/a'

inside 'cd node_modules; mv moved renamed; rm -r removed; cat renamed/lib/b'
quiet engine restart -t 0 "$TAG"
inside 'ls node_modules | xargs'
(cd project/node_modules && find . -type f | sort | xargs)
reviewed --ignored
uncounted accept --ignored
(cd project/node_modules && find . -type f | sort | xargs)
