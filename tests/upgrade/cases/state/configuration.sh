# A file that the release's setup wrote, with every key that it had, is valid and stays as it is.
# shellcheck source=tests/upgrade/lib.sh
. "$UPGRADE_LIB"
cat >config.toml <<END
cache_dir = "$BUILDS/cache"
data_dir = "data"
snapshot_limit = "8g"
templates = true
max_vcpus = 1
default_memory = "256m"

[profiles.all]
allow = ["api.example.com", "*.example.org:443", "GET https://git.example.com/team/*"]
deny = ["upload.example.org"]
mode = "enforce"
lifetime = "8h"
dns = ["192.0.2.53"]
ca_file = "/etc/ssl/certs/ca-certificates.crt"
proxy = "http://proxy.example.com:3128"
no_proxy = ["git.example.com"]
allow_engine_socket = false
review = ["/workspace"]
hide = [".env", "*.pem", "id_?sa", "secrets/", "config/*.key", "/workspace/.env", "**/token", "Login Data"]

[profiles.all.secrets.FROM_FILE]
file = "key"
hosts = ["api.example.com"]
header = "x-api-key"
placeholder = "fake"

[profiles.all.secrets.FROM_COMMAND]
command = ["echo", "token"]
interval = "5m"
hosts = ["api.example.com"]
header = "authorization"
END
(umask 077 && echo not-a-real-key-0123456789 >key)
with_file() { agentvm --config config.toml "$@"; }
with_file setup --no-register --backend "$BACKEND" --kernel "$BUILDS/installed/vmlinux" >&2
cp config.toml before.toml
decisions() { with_file policy check all api.example.com upload.example.org other.test; }
decisions >before.txt
upgrade
said with_file policy check | sed -n '1p; $p'
decisions | diff before.txt -
with_file setup --no-register >&2
cmp before.toml config.toml
