"""Mounts a small read-only FUSE file system at argv[1], and serves it until it is unmounted.

Each file holds its own name. A read of one of `together-0` to `together-7` is answered only when
all eight wait, and the first requests about `interrupted` fail with EINTR. SIGSTOP makes it hang.
"""

import contextlib
import ctypes
import errno
import os
import stat
import struct
import sys

LOOKUP, FORGET, GETATTR, OPEN, READ, STATFS, RELEASE, FLUSH, INIT = 1, 2, 3, 14, 15, 17, 18, 25, 26
INTERRUPT, BATCH_FORGET = 36, 42
DIRECT_IO = 1
# By node id. The root is 1.
NAMES = [b"", b"", b"plain", b"interrupted"] + [b"together-%d" % number for number in range(8)]

device = os.open("/dev/fuse", os.O_RDWR)
waiting: list[tuple[int, bytes]] = []
interruptions = {OPEN: 3, READ: 3}


def reply(unique: int, body: bytes = b"", error: int = 0) -> None:
    # The caller may have been killed.
    with contextlib.suppress(FileNotFoundError):
        os.write(device, struct.pack("IiQ", 16 + len(body), -error, unique) + body)


def attributes(node: int) -> bytes:
    mode = stat.S_IFDIR | 0o755 if node == 1 else stat.S_IFREG | 0o644
    return struct.pack("6Q10I", node, len(NAMES[node]) + 1, *[0] * 7, mode, 1, *[0] * 5)


def answer(opcode: int, unique: int, node: int, body: bytes) -> None:
    if NAMES[node] == b"interrupted" and interruptions.get(opcode):
        interruptions[opcode] -= 1
        reply(unique, error=errno.EINTR)
    elif opcode == INIT:
        reply(unique, struct.pack("4I2HI40x", 7, 31, 0, 0, 0, 0, 4096))
    elif opcode == LOOKUP and body[:-1] in NAMES:
        found = NAMES.index(body[:-1])
        reply(unique, struct.pack("Q32x", found) + attributes(found))
    elif opcode == LOOKUP:
        reply(unique, error=errno.ENOENT)
    elif opcode == GETATTR:
        reply(unique, bytes(16) + attributes(node))
    elif opcode == OPEN:
        reply(unique, struct.pack("QI4x", 0, DIRECT_IO))
    elif opcode == READ:
        offset, size = struct.unpack_from("8xQI", body)
        data = (NAMES[node] + b"\n")[offset : offset + size]
        if not data.startswith(b"together"):
            reply(unique, data)
            return
        waiting.append((unique, data))
        if len(waiting) == 8:
            while waiting:
                reply(*waiting.pop())
    elif opcode == STATFS:
        reply(unique, struct.pack("40x2I32x", 4096, 255))
    elif opcode in (RELEASE, FLUSH):
        reply(unique)
    elif opcode not in (FORGET, BATCH_FORGET, INTERRUPT):
        reply(unique, error=errno.ENOSYS)


options = b"fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other" % device
if ctypes.CDLL(None).mount(b"slow", os.fsencode(sys.argv[1]), b"fuse", 0, options) != 0:
    sys.exit("cannot mount a FUSE file system")
while True:
    try:
        request = os.read(device, 1 << 17)
    except OSError as error:
        if error.errno == errno.ENODEV:
            break
        raise
    opcode, unique, node = struct.unpack_from("4xIQQ", request)
    answer(opcode, unique, node, request[40:])
