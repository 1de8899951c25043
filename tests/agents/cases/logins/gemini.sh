# With no key, a login that is made at the prompt works.
. "${0%/*}/../../lib.sh"
terminal see 'Enter to log in inside' type '' see 'Sign in with Google' type '' \
    see 'authorization code' type the-code see 'Type your message' type "$TASK" see "$DONE" \
    type /quit see "$CLOSING_PROMPT" type d -- agentvm launch gemini
arrivals '/token$|:streamGenerateContent'
blocked gemini-app
