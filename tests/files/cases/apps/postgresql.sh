# PostgreSQL initialises an empty bind mount, runs pgbench, is killed, and recovers.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
postgres=$(awk -F: '$1 == "postgres" { print $3 }' "$FILES/root/etc/passwd")
install -d -m 700 -o "$postgres" data
serve() {
    c=$(start "${TOOLS[@]}" -v "$PWD/data:/data" -u "$postgres" \
        -e PGDATA=/data -e PGHOST=/tmp -e TZ=UTC "$DEV" sh -ec '
        PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
        test -e /data/PG_VERSION || initdb --data-checksums
        exec postgres -k /tmp')
    await logged "$c" 'ready to accept connections'
}
sql() { engine exec "$c" psql -XAtc "$1"; }
has_run() { (($(sql 'select count(*) from pgbench_history') >= 300)); }
trap 'engine logs "$c" >&2' EXIT
serve
engine exec "$c" pgbench -iq
quiet engine exec --detach "$c" pgbench -n -c 4 -T 3600
await has_run
committed=$(sql 'select count(*) from pgbench_history')
quiet engine kill "$c"
quiet engine wait "$c"
serve
logged "$c" 'redo done' && echo recovered
(($(sql 'select count(*) from pgbench_history') >= committed)) && echo nothing that was committed is lost
sql 'select (select sum(abalance) from pgbench_accounts) = (select sum(delta) from pgbench_history)'
