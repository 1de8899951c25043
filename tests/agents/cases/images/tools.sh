# The shared image has the usual tools, and no user of its own.
. "${0%/*}/../../lib.sh"
agentvm launch shell -- sh -ec '
    cd /tmp
    awk -F: "\$3 >= 1000 && \$3 < 65534 { print \"user \" \$1 }" /etc/passwd
    sudo id -un
    echo "int main(void) { return 0; }" | cc -x c - && ./a.out && echo compiled
    python3 -m venv --without-pip venv && python3 -c "import ensurepip, pip" && echo python
    curl --silent --fail https://registry.npmjs.org/ms | rg --only-matching "\"latest\": \"[0-9.]*\""
    git config user.name'
