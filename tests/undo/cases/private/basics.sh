# Private folders last between runs, and the host's folder is neither used nor changed.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
export RUNTIME=agentvm-private
mkdir -p project/node_modules project/web other
echo "the host's" >project/node_modules/mine
before=$(fingerprint project)
in_project() { run --memory 256m -v "$PWD/$1:/app" -w /app "${@:3}" "$BUSYBOX" sh -ec "$2"; }
in_project project 'find . | sort; for folder in node_modules web/build ~/.cache; do
    echo "$folder" >"$folder/file"; stat -fc %T "$folder"; done'
[[ $(fingerprint project) == "$before" ]] && echo the host is unchanged
in_project project 'cat node_modules/* web/build/* ~/.cache/*'
echo another project and another user
in_project other 'find . | sort'
in_project project 'ls -A node_modules; touch node_modules/new; stat -c %u node_modules' --user 1234 -e HOME=/tmp

echo the host removes its folder and makes it again
agent "$BUSYBOX"
rm -r project/node_modules
inside 'ls; cat node_modules/file'
mkdir project/node_modules
inside 'ls; echo more >>node_modules/file; cat node_modules/file'
ls -A project/node_modules
quiet engine rm --force "$TAG"

echo a read-only project and rootfs
run --memory 256m --read-only -v "$PWD/project:/src:ro" "$BUSYBOX" sh -ec '
    touch ~/.cache/new /src/web/build/new; cat /src/node_modules/file'
echo a new project in the place of the old one
rm -r project && mkdir project
in_project project 'ls -A node_modules'
