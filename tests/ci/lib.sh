# shellcheck shell=bash
# What the CI cases add to the parity cases' library. They name no runtime: agentvm is the default.
# shellcheck source=tests/manual/blocks.sh
. "${BASH_SOURCE[0]%/*}/../manual/blocks.sh"

# name_images: gives local images the names that the examples use. It takes minutes in the lab.
name_images() {
    docker tag "$DEV" python:3.11
    [[ $(docker images --quiet redis:7) ]] ||
        docker import --change 'CMD ["redis-server", "--protected-mode", "no"]' --change 'EXPOSE 6379' \
            --change 'WORKDIR /data' "$CI_TOOLS/redis.tar" redis:7 >&2
}

# example NAME: copies that folder of examples/ here, and provides its images.
example() {
    name_images
    cp -r "$CI_EXAMPLES/$1/." .
}

# commit: makes this folder a repository, as tools that run a pipeline expect.
commit() {
    git init --quiet --initial-branch=main
    git add --all
    git -c user.name=Tester -c user.email=tester@example.com commit --quiet --message=First
}

# kernels: copies its input, with GUEST for each release of a guest's kernel and HOST for the host's.
kernels() { sed -E -e 's/[0-9]+\.[0-9]+\.[0-9]+-agentvm\b/GUEST/g' -e "s/$(uname -r | sed 's/[.+]/\\&/g')/HOST/g"; }

# has_no_sandbox: nothing of agentvm's is left, running or not.
has_no_sandbox() { [[ $(agentvm ls --json) == '[]' ]]; }

# Under with-engine there is no systemd, and this stands in for it.
[[ -d /run/systemd/system ]] || systemctl() {
    [[ $* == daemon-reload ]] || { [[ $* == 'restart docker' ]] && restart-docker; }
}

# restart_docker: does what setup asks for.
restart_docker() { systemctl daemon-reload && systemctl restart docker; }

# build OPTION... CONTEXT: builds the image $TAG, with no step taken from the cache.
build() { docker build --no-cache --label "parity=$TAG" --tag "$TAG" "$@" >&2; }

# try_builder: what both builders must do alike.
try_builder() {
    local server
    server=$(docker run --detach --label "parity=$TAG" "$BUSYBOX" sh -c 'echo fetched >/tmp/page; exec httpd -f -h /tmp')
    await listening "$server" 80
    cat >Dockerfile <<END
FROM $BUSYBOX AS first
RUN uname -r >/first

FROM $BUSYBOX
COPY --from=first /first /
RUN wget -q http://$(address "$server")/page && rm /bin/vi && ln /page /link && chmod 4750 /page
USER user
WORKDIR /home/user
RUN uname -r >second
END
    build .
    docker run --rm --user root "$TAG" sh -c \
        'cat /first second /link; stat -c "%n %U %a %h" second /page; test -e /bin/vi || echo deleted' | kernels
    printf '%s\n' "FROM $BUSYBOX" 'RUN echo "failing on $(uname -r)" >&2; exit 7' | status build - 2>log
    grep -Eo -m1 'failing on [0-9][-.a-z0-9]*' log | kernels
    grep -Eo -m1 'code: [0-9]+' log
}

# run_workflow: prints what the steps print under act, and then its status.
run_workflow() {
    local status=0
    ACT_DISABLE_VERSION_CHECK=1 act push --pull=false --rm --no-cache-server --json &>../act.log || status=$?
    cat ../act.log >&2
    jq --raw-input --join-output 'fromjson? | select(.raw_output).msg' ../act.log | kernels
    echo "status $status"
}
