# `accept` applies what `diff` showed. Whatever has changed since, or was not covered, is held back.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
mkdir project
for file in same later sly mode link removed; do echo old >project/$file; done
agent "$BUSYBOX"
inside 'for file in same later sly mode link; do echo read >$file; done; touch -r sly /tmp/time'
reviewed
inside 'echo unread >>later; echo unread >added; rm removed; chmod +x mode; ln -sf same link
    echo evil 1<>sly; touch -r /tmp/time sly'
accept
named same later added removed mode link sly
show same later added removed mode link sly
accept
accept later
changes later
accept
show later added
changes
accept
show added removed sly

# With no diff since a complete accept, a script gets everything, and a summary of it.
inside 'echo scripted >blind'
accept
cat stdout stderr | grep -c 'blind *|'
show blind
