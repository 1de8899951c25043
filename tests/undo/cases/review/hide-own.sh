# The guest keeps the files that it makes under hidden names, until the host writes to them.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
echo secret >project/host.pem
RUNTIME=agentvm-discreet counter -v "$PWD/project:/workspace"
show() { inside 'cd /workspace; grep -r . .env $(find . -name "*.pem" | sort) 2>/dev/null | xargs' "$@"; }
inside 'cd /workspace; mkdir certifi; echo made >certifi/cacert.pem; echo draft >draft; mv draft moved.pem
    sed -i s/draft/moved/ moved.pem; cp moved.pem gone.pem; rm gone.pem; echo example >.env
    cp blob big.pem; cmp blob big.pem; mv big.pem big; cmp blob big'
show
quiet agentvm snapshot "$TAG"
inside 'cd /workspace; echo more >>.env; rm moved.pem; mv certifi stash'
show
quiet agentvm rewind "$TAG"
show
quiet agentvm fork "$TAG" "$TAG-copy"
show "$TAG-copy"
quiet engine restart -t 0 "$TAG"
show

quiet engine exec --detach "$TAG" sh -c 'exec 3</workspace/.env; touch /tmp/open
    until [ -e /tmp/go ]; do sleep 0.1; done; cat <&3 >/tmp/read; touch /tmp/done'
await inside 'test -e /tmp/open'
echo secret >>project/.env
echo secret >project/next && mv project/next project/moved.pem
inside 'touch /tmp/go'
await inside 'test -e /tmp/done'
inside 'cd /workspace; grep secret /tmp/read || echo not through a descriptor
    ls -A | grep -e env -e pem || echo unlisted; (echo x >.env) || echo unwritten'
show
cat project/.env project/moved.pem
