# A handler that is not fixed runs the container's own interpreter, and the newest one wins.
# shellcheck source=tests/guest/lib.sh
. "$GUEST_LIB"
# One whose fixed interpreter has no path on the host is left out, and harms nothing.
only_in_lab
[[ -e $BINFMT/register ]] || mount -t binfmt_misc binfmt_misc $BINFMT
trap 'echo -1 >$BINFMT/status' EXIT
cp /usr/bin/true gone
for rule in ':old:E::kind::/tmp/old:' '|a: name|E||kind||/tmp/new|' ':magic:M:1:\x00\x3a:\xff\x7f:/tmp/magic:' \
    ":gone:E::gone::$PWD/gone:F"; do
    printf '%s\n' "$rule" >$BINFMT/register
done
rm gone
run --workdir /tmp "$BUSYBOX" sh -c '
    for name in old new magic; do printf "#!/bin/sh\necho $name: \$1\n" >$name; done
    echo false | tee a.kind >c.gone
    printf "x\0\272" >b
    chmod +x *
    ./a.kind; ./b; ./c.gone || echo gone: fails'
