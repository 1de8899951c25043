# An exception lets its files through, and a pattern that would hide nothing is refused.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
project
mkdir project/{config,public}
echo secret | tee project/{.env,a.pem,public/real.pem} >project/config/a.key
echo open | tee project/.env.example >project/public/ca.pem
RUNTIME=agentvm-excepting counter -v "$PWD/project:/workspace"
inside 'cd /workspace; grep -rl -e secret -e open . | sort'
RUNTIME=agentvm-excepting status run -v "$PWD/project:/app" "$BUSYBOX" true
RUNTIME=agentvm-misplaced run -v "$PWD/project:/app" "$BUSYBOX" true 2>&1 | grep -o '"/config.*key"'

check() {
    printf '[profiles.p]\nhide = [%s]\n' "$1" >check.toml
    said agentvm policy check "$PWD/check.toml" | sed 's/.*line 2: //'
}
for patterns in '"*.{pem,key}"' '".env, *.pem"' '"/.env"' '"~/.ssh"' '"keys/", "!keys/README"'; do
    check "$patterns"
done
