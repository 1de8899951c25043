# What only the guest's commits hold is named, and no merge of them overwrites a file that git ignores.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
echo mine >project/build.log
agent "$DEV"
inside 'mkdir .husky; echo hook >.husky/pre-commit; echo sly >>README; echo plain >plain
    git add -A; git commit -q -m tidy; rm -r .husky; echo readme >README'
reviewed
grep -e FLAGGED -e 'not as in' patch
accept
grep flagged stderr | sed "s/$TAG/NAME/"

inside 'echo theirs >build.log; git add --force build.log; git commit -q -m log'
reviewed
grep FLAGGED patch
accept
named build.log
accept --branch
named build.log
branches

# An ignored file of the owner's is not replaced on the strength of a count.
inside 'git reset -q HEAD~; echo new >new.log'
reviewed
accept --ignored
show build.log new.log
reviewed --ignored
accept --ignored
show build.log

# The owner's global rules count too.
echo private >rules
owner config core.excludesFile "$PWD/rules"
echo mine >project/private
inside 'echo theirs >private; git add private; git commit -q -m private; rm private'
reviewed
accept
named private
