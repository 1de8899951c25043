# What the page on presets shows works as it is typed.
# shellcheck source=tests/manual/lib.sh
. "$MANUAL/tests/manual/lib.sh"
open_page docs/presets.md
follow profiles.work
follow 'policy show'
grep -o -e '^ubuntu ' -e '^# The npm registry' -e '"docs.example.com"' -e '^file = .*' ../said
close_page
