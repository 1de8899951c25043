# commit has what a running container has just written, even through a mapping; so has export.
c=$(start "$DEV" python3 -uc '
import mmap, signal
file = open("/note", "w+b", buffering=0)
file.write(b"?????? a mapping\n")
mapping = mmap.mmap(file.fileno(), 0)
mapping[:6] = b"via   "
print("ready")
signal.pause()')
await logged "$c" ready
[[ $KIND == docker ]] && pause=() || pause=(--pause --quiet)
quiet engine commit "${pause[@]}" --change "LABEL parity=$TAG" "$c" "localhost/$TAG"
run "localhost/$TAG" cat /note
c=$(start "$BUSYBOX" sh -c 'echo exported >/note; echo ready; exec sleep 86400')
await logged "$c" ready
engine export "$c" | tar -xO note
