# The host and two containers write one SQLite database at once, in its default journal mode.
cat >write.py <<'END'
import os, sqlite3, sys, time
db = sqlite3.connect("db", timeout=600, isolation_level=None)
db.execute("pragma synchronous=off")
open(f"ready-{sys.argv[1]}", "w").close()
while len([name for name in os.listdir() if name.startswith("ready")]) < 3:
    time.sleep(0.01)
for _ in range(int(sys.argv[2])):
    db.execute("update t set n = n + 1")
    time.sleep(0.01)
END
python3 -c 'import sqlite3; sqlite3.connect("db").executescript("create table t(n); insert into t values(0)")'
for name in one two; do run -v "$PWD:/work" -w /work "$DEV" python3 write.py $name 50 & done
python3 write.py host 100
wait
run -v "$PWD:/work" "$DEV" sqlite3 /work/db 'select n from t; pragma integrity_check'
