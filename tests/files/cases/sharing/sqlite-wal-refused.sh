# Unlike under runc, a WAL database that is open on one side is refused on the other, and stays whole.
insert='
import sqlite3, sys, time
db = sqlite3.connect("db", isolation_level=None, timeout=0)
db.execute("insert into t values(1)")
open(sys.argv[1], "w").close()
time.sleep(int(sys.argv[2]))'
python3 -c 'import sqlite3; sqlite3.connect("db").executescript("pragma journal_mode=wal; create table t(n)")'
c=$(idle -v "$PWD:/work" -w /work "$DEV")
refused() { "$@" python3 -c "$insert" second 0 2>&1 | grep -Eq 'locking protocol|database is locked'; }
python3 -c "$insert" host 86400 &
await test -e host
refused engine exec "$c" && echo the container is refused
kill $!
wait
quiet engine exec --detach "$c" python3 -c "$insert" container 86400
await test -e container
refused && echo the host is refused
engine exec "$c" python3 -c "$insert" also 0
quiet engine kill "$c"
quiet engine wait "$c"
python3 -c '
import sqlite3
for query in "select count(*) from t", "pragma integrity_check":
    print(*sqlite3.connect("db").execute(query).fetchone())'
