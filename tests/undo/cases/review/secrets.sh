# Hidden files stay hidden under review, and the guest's file of the same name never replaces one.
# shellcheck source=tests/undo/review.sh
. "$REVIEW_LIB"
repository
mkdir -p project/node_modules/{tool,later}
echo hunter2 | tee project/{.env,src/deep/key.pem} >project/node_modules/tool/.env
echo public >project/public.pem
RUNTIME=agentvm-guarded agent "$BUSYBOX"
echo hunter2 | tee project/later.pem >project/node_modules/later/key.pem
outcome refresh
inside 'find . -name .env -o -name "*.pem"; grep -rl hunter2 . || echo nothing found'
changes --ignored

inside 'echo own >.env; echo own >own.pem; rm -r src/deep node_modules'
reviewed --ignored
grep -c hunter2 patch || true
accept --flagged --ignored
discard .env
inside 'cat .env 2>/dev/null || echo still hidden'
uncounted accept --flagged --ignored
show .env own.pem src/deep/{notes,key.pem} node_modules/{tool/.env,later/key.pem}
