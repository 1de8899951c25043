# Vite tells the browser to reload after an edit on the host, in place or by rename, without polling.
# shellcheck source=tests/files/lib.sh
. "$FILES_LIB"
cp -a "$FILES/vite/." .
echo '<script type="module" src="/main.js"></script>' >index.html
echo 'console.log("first")' >main.js
cat >browser.cjs <<'END'
const load = () => require("http").get("http://127.0.0.1:5173/main.js", (reply) =>
    reply.once("data", (text) => console.log("loaded", `${text}`.split("\n")[0])));
const socket = new (require("ws"))("ws://127.0.0.1:5173/", "vite-hmr");
socket.on("message", (text) => ["connected", "full-reload"].includes(JSON.parse(text).type) && load());
END
c=$(start -v "$PWD:/app" -w /app "$DEV" node --no-opt node_modules/vite/bin/vite.js --host 127.0.0.1)
await logged "$c" Local:
quiet engine exec --detach "$c" sh -c 'node browser.cjs >/proc/1/fd/1 2>&1'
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
