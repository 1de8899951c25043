# Each of the guest's branches keeps a branch of its own, whatever its name and whichever is checked out.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
agent "$DEV"
work='work() { git switch -q -c $1 main; echo $2 >$2; git add $2; git commit -q -m $2; }'
subjects() { owner log --format=%s --branches=agentvm --not main | sort | xargs; }
inside "$work; work topic/x slash; work topic-x dash; work first early"
quiet accept --branch
subjects
inside "$work; work second late"
quiet accept --branch
subjects
