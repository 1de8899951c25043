# With no key, a login that is made inside works, and lasts until the next launch.
. "${0%/*}/../../lib.sh"
agentvm launch claude -- auth login <<<'code#state' | grep -o 'Login successful'
agentvm launch claude -- --print Hello
arrivals '/v1/oauth/token|/v1/messages'
blocked claude-app
