# A program can fill its own pages on demand with userfaultfd, as garbage collectors and snapshots do.
run -i --security-opt seccomp=unconfined "$DEV" sh -ec 'gcc -pthread -x c -o /tmp/it -; /tmp/it' <<'EOF'
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
static int faults;
static char *page, contents[4096] = "filled";
static void *serve(void *unused) {
    struct uffd_msg fault;
    read(faults, &fault, sizeof fault);
    printf("a fault at the page: %s\n", fault.arg.pagefault.address == (long)page ? "True" : "False");
    ioctl(faults, UFFDIO_COPY, &(struct uffdio_copy){(long)page, (long)contents, 4096});
    return unused;
}
int main(void) {
    pthread_t server;
    page = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    faults = syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY);
    if (ioctl(faults, UFFDIO_API, &(struct uffdio_api){UFFD_API}) ||
        ioctl(faults, UFFDIO_REGISTER, &(struct uffdio_register){{(long)page, 4096}, UFFDIO_REGISTER_MODE_MISSING}))
        return perror("userfaultfd"), 1;
    pthread_create(&server, 0, serve, 0);
    if (*(volatile char *)page)
        printf("read: %s\n", page);
}
EOF
