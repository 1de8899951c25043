# A container that fails is restarted until it succeeds.
c=$(start --restart on-failure:5 "$BUSYBOX" sh -c 'echo x >>/tries; echo "try $(wc -l </tries)"; test $(wc -l </tries) = 3')
await logged "$c" 'try 3'
await prints exited inspect "$c" .State.Status
engine logs "$c"
inspect "$c" .State.ExitCode
