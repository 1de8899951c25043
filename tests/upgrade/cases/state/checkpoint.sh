# The release's checkpoint is restored. Docker's own commands for this are experimental.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
cp -a "$AGENTVM_TEST_IMAGES/busybox" rootfs
runc spec
trap 'agentvm delete --force "$TAG"' EXIT
python3 - <<'END'
import json
config = json.load(open("config.json"))
config["process"] |= {"terminal": False, "args": ["sleep", "86400"]}
config["linux"]["resources"]["memory"] = {"limit": 256 << 20}
json.dump(config, open("config.json", "w"))
END
agentvm run --detach "$TAG" >&2
agentvm exec "$TAG" sh -c 'echo only in memory >/dev/shm/note'
agentvm checkpoint "$TAG"
upgrade
agentvm restore --detach "$TAG" >&2
agentvm exec "$TAG" cat /dev/shm/note
