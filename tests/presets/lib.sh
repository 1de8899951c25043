# shellcheck shell=bash
# What these cases share, besides the helpers of the parity cases. They run one at a time.

: >"$MOCKS/arrivals"

# under PRESET: runs the script on standard input there, and then prints the hosts that it reached
# and what was blocked. In the script, `fails COMMAND...` says that it does.
under() {
    local name options=()
    for name in CARGO_HTTP_CAINFO GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS PIP_CERT SSL_CERT_FILE; do
        options+=(--env "$name=/mocks.pem")
    done
    RUNTIME=agentvm-$1 run --name "$TAG" "${options[@]}" --workdir /work --env HOME=/root \
        --env PATH=/usr/bin:/usr/sbin:/opt/clients/bin:/opt/rust/bin --env JAVA_HOME=/opt/clients/lib/jvm \
        --volume "$MOCKS/ca.pem:/mocks.pem:ro" --volume "$PREPARED/clients/:/opt/clients:ro" \
        --volume "$RUST:/opt/rust:ro" localhost/preset-clients bash -ec '
        fails() { "$@" >/dev/null 2>&1 </dev/null && echo "$*: GOT OUT" || echo "$*: fails"; }
        '"$(cat)"
    sort -u "$MOCKS/arrivals" | sed 's/^/reached: /'
    agentvm audit --json "$TAG" |
        jq -r 'select(.decision != "allow") | ["blocked:", .method // empty, .host] | join(" ")' | sort -u
}
