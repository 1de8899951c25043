# BuildKit's cache, bind, tmpfs, secret and SSH mounts reach a step's guest, and stay out of the image.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
echo "from the context" >note
echo "from a secret" >token
openssl genrsa -out key 2048
cat >count-keys.py <<'END'
import os, socket, struct
agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ["SSH_AUTH_SOCK"])
agent.sendall(struct.pack(">IB", 1, 11))
print("keys in the agent:", struct.unpack(">IBI", agent.recv(9, socket.MSG_WAITALL))[2])
END
cat >Dockerfile <<END
FROM $DEV
RUN --mount=type=cache,id=$TAG,target=/cache uname -r >/cache/kernel
RUN --mount=type=cache,id=$TAG,target=/cache --mount=target=/context --mount=type=tmpfs,target=/scratch \
    --mount=type=secret,id=token --mount=type=ssh --network=none <<STEP
set -e
exec >/report
uname -r
cat /cache/kernel /context/note /run/secrets/token
touch /context/note || echo "the context is read-only"
stat --file-system --format %T /scratch
python3 /context/count-keys.py
ls /sys/class/net
STEP
END
build --secret id=token,src=token --ssh default=key .
docker run --rm "$TAG" sh -c 'cat /report; ls -d /cache /context /scratch /run/secrets/* /run/buildkit/* | wc -l' | kernels
