# Vite tells the browser to reload after an edit on the host, in place or by rename, without polling.
# shellcheck source=conformance/files/lib.sh
. "$FILES_LIB"
cp -a "$FILES/vite/." .
echo '<script type="module" src="/main.js"></script>' >index.html
echo 'console.log("first")' >main.js
cat >browser.cjs <<'END'
const load = async () => console.log("loaded", await (await fetch("http://127.0.0.1:5173/main.js")).text());
const socket = new (require("ws"))("ws://127.0.0.1:5173/", "vite-hmr");
socket.on("message", (text) => ["connected", "full-reload"].includes(JSON.parse(text).type) && load());
END
c=$(start -v "$PWD:/app" -w /app "$DEV" sh -c '
    node node_modules/vite/bin/vite.js --host 127.0.0.1 &
    until curl -so /dev/null http://127.0.0.1:5173/; do sleep 1; done
    exec node browser.cjs')
shows() { await logged "$c" "^loaded.*\"$1\"" && echo "$1"; }
trap 'engine logs "$c" >&2' EXIT
quiet shows first
echo 'console.log("in place")' >main.js
shows 'in place'
for text in 'by rename' 'by rename again'; do
    echo "console.log(\"$text\")" >.main.js.swp
    mv .main.js.swp main.js
    shows "$text"
done
