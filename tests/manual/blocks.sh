# shellcheck shell=bash
# Takes blocks out of the manual, so that a test runs what the reader sees. Each PAGE is a path in the checkout.
# check-claims finds the calls of `shown` and `type_in` in the tests' text, so write out their arguments.

MANUAL=$(realpath "${BASH_SOURCE[0]%/*}/../..")

# split_page PAGE FOLDER: writes each block there as LINE.LANGUAGE. An indented block counts as `sh`, and a
# fenced one that names no language as `text`.
split_page() {
    awk -v folder="$2" '
        function begin(language) { file = sprintf("%s/%04d.%s", folder, NR, language); printf "" >file }
        match($0, /^ *(```+|~~~+) */) {
            language = substr($0, RLENGTH + 1)
            if (fenced) file = ""; else begin(language ? language : "text")
            fenced = !fenced
            next
        }
        fenced { print >file; next }
        (file || !in_paragraph) && sub(/^(    |\t)/, "") { if (!file) begin("sh"); print >file; next }
        NF { file = "" }
        { in_paragraph = NF && !/^#/ }' "$MANUAL/$1"
}

# find_block FOLDER PATTERN: prints the path of the only block there that matches.
find_block() {
    local found
    found=$(grep -rl -- "$2" "$1") && [[ $found != *$'\n'* ]] && echo "$found"
}

# shown PAGE PATTERN: prints the page's only block that matches.
shown() (
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    split_page "$1" "$folder"
    block=$(find_block "$folder" "$2") || { echo "$1 must have exactly one block with: $2" >&2 && exit 1; }
    cat "$block"
)

# type_in PAGE PATTERN: runs that block in this shell, where the words of the array IMAGE stand for that placeholder,
# and $BUNDLE for that one.
type_in() {
    local text
    text=$(shown "$@") || return
    eval "$(sed -E 's/\b(IMAGE|BUNDLE)\b/"${\1[@]}"/' <<<"$text")"
}
