# --ipc container: would share nothing, and is refused. The host's namespace is replaced as before.
. "${0%/*}/../../lib.sh"
attempt "a sandbox's" --ipc "container:$(idle --ipc shareable "$BUSYBOX")"
attempt "a runc container's" --ipc "container:$(RUNTIME=runc idle --ipc shareable "$BUSYBOX")"
attempt "the host's" --ipc host
