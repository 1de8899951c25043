# PostgreSQL is reached through its socket folder from the host and from a second sandbox, with peer authentication.
mkdir -m 777 sockets
printf 'local all all peer map=who\n' >hba.conf
printf 'who postgres postgres\nwho root postgres\n' >ident.conf
chmod a+r hba.conf ident.conf
bin=/usr/lib/postgresql/15/bin
db=$(start --network none --user postgres -v "$PWD/sockets:/var/run/postgresql" -v "$PWD/hba.conf:/hba.conf:ro" \
    -v "$PWD/ident.conf:/ident.conf:ro" "$SERVICES" $bin/postgres -h '' -p 5432 -c ssl=off -c hba_file=/hba.conf \
    -c ident_file=/ident.conf -c config_file=/etc/postgresql/15/main/postgresql.conf -c external_pid_file=/tmp/pid)
await logged "$db" 'ready to accept connections'
psql=("$bin/psql" -U postgres -Atq)

second() { run --network none --user "$1" -v "$PWD/sockets:/var/run/postgresql" "$SERVICES" "${psql[@]}" "${@:2}"; }
second postgres -c "create table t as select generate_series(1, 100000) as n" -c "select 'a second sandbox counts ' || count(*) from t"
second nobody -c "select 1" 2>&1 | grep -o 'Peer authentication failed'

# The host has no client of its own, so the image's runs here under runc, on the host's kernel.
RUNTIME=runc second root -c "select n from t" | awk '{ sum += $1 } END { printf "the host sums %.0f\n", sum }'

quiet engine stop --time $((20 * SLOW)) "$db"
echo "left after a stop: $(ls -A sockets)."
