# policy check explains decisions, and names the line of a mistake.
. "${0%/*}/../../lib.sh"
agentvm policy check coding https://API.example.com./ upload.example.org:443 git.example.com:22 10.0.0.1:80
agentvm policy check --profile odd 'POST https://www.example.org/public'
agentvm policy check codng api.example.com 2>&1 | grep -c 'no profile'
printf '\xef\xbb\xbf[profiles.a]\r\nallow = []\r\n' >good.toml
printf '[profiles.a]\nallow = []\ndenny = ["a.test"]\n' >bad.toml
printf '[profiles.a]\n[profiles.a.secrets.KEY]\nfile = "absent"\nhosts = ["a.test"]\nheader = "key"\n' >keyless.toml
agentvm --config keyless.toml doctor | grep -c '^note  *profile .* no container will start: secret KEY'
for file in good.toml bad.toml; do status agentvm policy check $file 2>&1 | sed "s|$PWD/||; s/; the keys.*//"; done
