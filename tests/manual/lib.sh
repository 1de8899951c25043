# shellcheck shell=bash
# Follows a page of the manual, block by block, as its reader would.
# shellcheck source=tests/manual/blocks.sh
. "${BASH_SOURCE[0]%/*}/blocks.sh"

# open_page PAGE: its `sh`, `console` and `toml` blocks must all be taken before close_page.
open_page() {
    blocks=$(mktemp -d "$PWD/../blocks.XXXXXX")
    split_page "$1" "$blocks"
    find "$blocks" -type f ! -name '*.sh' ! -name '*.console' ! -name '*.toml' -delete
    # The reader's configuration and containers must not outlast the case.
    cp "$AGENTVM_CONFIG" "$blocks.toml"
    trap 'cat "$blocks.toml" >"$AGENTVM_CONFIG"; engine ps --all --quiet | xargs -r "$ENGINE" rm --force >&2' EXIT
}

# take PATTERN: sets `block` to the page's next one, which must match.
take() {
    local left=("$blocks"/*)
    block=$blocks.${left[0]##*.}.now
    mv "${left[0]}" "$block"
    grep -q -- "$1" "$block" || ! echo "the next block is not the one with: $1" >&2
}

# follow PATTERN: does what the next block shows. The output of an `sh` block is kept in ../said.
follow() {
    take "$1"
    case $block in
    *.toml.now) cat "$block" >>"$AGENTVM_CONFIG" ;;
    *.sh.now) sed "s/\bIMAGE\b/$TAG/" "$block" | bash -ec "$(cat)" >../said ;;
    *.console.now)
        sed -n 's/^\$ //p' "$block" | bash -ec "$(cat)" 2>../warned | sed "s|$PWD|/home/me/project|" >../said
        grep -v '^\$ ' "$block" | diff - ../said || ! cat ../warned >&2
        ;;
    esac
}

close_page() { rmdir "$blocks" && echo "every block was followed"; }

# image_that SCRIPT: makes what the page calls IMAGE.
image_that() {
    quiet engine commit --change "LABEL parity=$TAG" "$(container create "$BUSYBOX" sh -ec "$1")" "$TAG"
}
