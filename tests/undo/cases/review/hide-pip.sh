# pip installs itself, with its cacert.pem, where *.pem is hidden, and a later container can read that.
# shellcheck source=tests/undo/lib.sh
. "$UNDO_LIB"
mkdir project
echo secret >project/host.pem
in_project() { RUNTIME=agentvm-discreet run -v "$PWD/project:/workspace" -w /workspace "$DEV" sh -ec "$1"; }
in_project 'wheel=$(echo /usr/share/python-wheels/pip-*.whl)
    python3 "$wheel/pip" install --quiet --no-index --no-compile --target packages "$wheel"' >&2
in_project 'find . -name "*.pem" -exec grep -l CERTIFICATE {} +; ls'
