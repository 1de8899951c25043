# Under act, a JavaScript action and a Docker action share the job's files, and a failed step fails the job.
# shellcheck source=tests/ci/lib.sh
. "$CI_LIB"
example github-actions
mkdir script image
echo '{name: script, description: test, runs: {using: node20, main: main.js}}' >script/action.yml
cat >script/main.js <<'END'
require("fs").writeFileSync("note", `the script ran on ${require("os").release()}\n`)
END
echo '{name: image, description: test, runs: {using: docker, image: Dockerfile}}' >image/action.yml
cat >image/Dockerfile <<END
FROM $BUSYBOX
RUN uname -r >/built-on
CMD echo "the image was built on \$(cat /built-on) and ran on \$(uname -r)" >>note
END
cat >.github/workflows/test.yml <<'END'
on: push
jobs:
  test:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - uses: ./script
      - uses: ./image
      - run: cat note; test -e /var/run/docker.sock || echo "no engine's socket"
      - run: exit 3
      - run: echo "not reached"
END
commit
run_workflow
