# With no review, turns cover the owner's own folder. The owner's edits between turns are kept.
. "${0%/*}/../../turns.sh"
under turning-directly
sandbox "$BUSYBOX"
agent 'turn "echo agent >notes"; turn :'
echo owner >>project/notes
agent 'turn "echo wrecked >notes"'
quiet agentvm undo
cat project/notes
agent 'turn "echo again >notes"'
echo owner >>project/notes
said agentvm undo
quiet agentvm undo --force
xargs <project/notes
