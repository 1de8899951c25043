# A 32-bit program lists each entry of a large folder once, and can go back to an offset that it was given.
mkdir large
(cd large && seq 3000 | xargs touch)
cat >list.c <<'END'
static int call(int n, int a, int b, int c) { int r; asm volatile("int $0x80" : "=a"(r) : "a"(n), "b"(a), "c"(b), "d"(c) : "memory"); return r; }
enum { EXIT = 1, WRITE = 4, OPEN = 5, LSEEK = 19, GETDENTS = 141 };
struct entry { unsigned ino, next; unsigned short size; char name[]; };
static char buffer[1000];
/* Takes only the first two entries of each batch, and seeks to the third. */
void _start(void) {
    int fd = call(OPEN, (int)"/work/large", 0, 0), n;
    while ((n = call(GETDENTS, fd, (int)buffer, sizeof buffer)) > 0)
        for (int at = 0, taken = 0; at < n && taken < 2; taken++) {
            struct entry *entry = (void *)(buffer + at);
            int len = 0;
            while (entry->name[len]) len++;
            entry->name[len] = '\n';
            call(WRITE, 1, (int)entry->name, len + 1);
            call(LSEEK, fd, entry->next, 0);
            at += entry->size;
        }
    call(EXIT, -n, 0, 0);
}
END
run -v "$PWD:/work" "$DEV" sh -ec '
    gcc -m32 -static -nostdlib -fno-builtin -fno-pie -fno-stack-protector -o /tmp/list /work/list.c
    /tmp/list >/dev/shm/names; cat /dev/shm/names' >names
echo "$(wc -l <names) entries, $(sort -u names | wc -l) different"
