# A container and a build step under Docker inside trust the CA, and the image that is built lacks it.
. "${0%/*}/../../lib.sh"
. "${0%/*}/../../../files/lib.sh"
. "${0%/*}/../../nested-image.sh"
c=$(start --privileged -v "$(volume inner):/var/lib/docker" -v "$PWD/inner:/inner:ro" "${DIND[@]}" dockerd)
await logged "$c" 'API listen on'
inside "$c" <<'END'
tar -C /inner -c . | docker import - localhost/inner >/dev/null
docker run --rm localhost/inner /bin/curl -sS https://api.example.com/
printf '%s\n' 'FROM localhost/inner' 'RUN cd /etc/ssl/certs && echo rebuilt >new && mv new ca-certificates.crt && \' \
    '/bin/curl -sS https://api.example.com/ >/fetched' | docker build --quiet --tag built - >/dev/null
docker export "$(docker create built true)" | tar -xO etc/ssl/certs/ca-certificates.crt fetched
END
