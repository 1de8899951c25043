# `diff` does not hold a large file in memory, and a large ignored file is copied only when written.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
yes 'a line of text' | head -c 120M >project/text
truncate --size 120M project/binary
yes 'a line of the log' | head -c 64M >project/big.log
agent "$BUSYBOX"
inside 'echo x >>text; echo x >>binary; head -n 1 big.log'
echo "copies of the ignored file: $(find "$(kept)" -name big.log -printf '%k\n' | awk '$1 > 1024' | wc -l)"
peak() {
    python3 -c 'import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
mebibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
print("under 100 MiB" if mebibytes < 100 else f"{mebibytes} MiB")' "$@"
}
peak agentvm diff "$TAG"
peak agentvm diff --stat "$TAG"
inside 'echo x >>big.log'
stat -c %s project/big.log
peak agentvm accept "$TAG" text binary
reviewed --ignored
accept big.log
stat -c %s project/{text,binary,big.log}
head -n 1 project/big.log
