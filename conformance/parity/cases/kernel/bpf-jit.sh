# A BPF program is compiled to machine code, as seccomp filters and network plugins expect for speed.
run -i --cap-add SYS_ADMIN --security-opt seccomp=unconfined "$DEV" python3 - <<'EOF'
import ctypes, struct
libc = ctypes.CDLL(None, use_errno=True)
SOCKET_FILTER, PROG_LOAD = 1, 5
# r0 = 0; exit
code = ctypes.create_string_buffer(struct.pack("QQ", 0xB7, 0x95))
licence = ctypes.create_string_buffer(b"MIT")
request = struct.pack("IIQQ", SOCKET_FILTER, 2, ctypes.addressof(code), ctypes.addressof(licence))
program = libc.syscall(321, PROG_LOAD, request, ctypes.c_size_t(len(request)))
print("compiled:", "prog_jited:\t1" in open(f"/proc/self/fdinfo/{program}").read())
EOF
