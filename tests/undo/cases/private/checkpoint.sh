# A checkpoint has the private folders as they were, in a file with no holes for an engine to fill.
cp -a "$AGENTVM_TEST_IMAGES/busybox" rootfs
mkdir project
runc spec
python3 - <<'END'
import json
config = json.load(open("config.json"))
config["process"] |= {"terminal": False, "args": ["sleep", "86400"]}
config["mounts"].append({"destination": "/app", "source": "project", "options": ["rbind"]})
json.dump(config, open("config.json", "w"))
END
trap 'agentvm delete --force "$TAG"; agentvm delete --force "$TAG-other"' EXIT
inside() { agentvm exec "${2:-$TAG}" sh -ec "cd /app/node_modules; $1"; }
# Whatever the guest has cached, this reads the disk.
stored() { inside 'dd if=file iflag=direct bs=4096 status=none' "$@"; }

agentvm --profile private run --detach "$TAG" >&2
inside 'echo saved >file'
agentvm checkpoint --leave-running "$TAG"
inside 'echo later | dd of=file conv=notrunc,fsync status=none'
agentvm delete --force "$TAG"
find checkpoint -name 'agentvm.disk-*' -size -8M | wc -l
agentvm --profile private restore --detach "$TAG" >&2
stored
agentvm checkpoint "$TAG"
agentvm --profile private restore --detach "$TAG-other" >&2
stored "$TAG-other"

# A checkpoint that fails while it replaces the files of another leaves no guest with the wrong disk.
disk=$(echo checkpoint/agentvm.disk-*)
mv "$disk" older-disk
mkdir "$disk"
agentvm checkpoint "$TAG-other" || echo failed
stored "$TAG-other"
rmdir "$disk"
mv older-disk "$disk"
find checkpoint -type f ! -path "$disk"
agentvm --profile private restore --detach "$TAG" &>error || grep -o 'holds no checkpoint' error

# Nor does the checkpoint of a container that has no disk.
agentvm run --detach "$TAG" >&2
agentvm checkpoint "$TAG"
ls checkpoint
