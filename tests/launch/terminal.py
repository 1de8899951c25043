"""Runs a command on a terminal, answers its prompts, and prints all that it showed and its status.

terminal.py [PROMPT ANSWER]... -- COMMAND...

An answer that looks like a key is typed only once the echo is off.
"""

import os
import pty
import sys
import termios
import time

split = sys.argv.index("--")
dialogue, command = sys.argv[1:split], sys.argv[split + 1 :]
pid, terminal = pty.fork()
if pid == 0:
    os.execvp(command[0], command)

unanswered = b""
while True:
    try:
        shown = os.read(terminal, 4096)
    except OSError:
        break
    sys.stdout.buffer.write(shown)
    sys.stdout.buffer.flush()
    unanswered += shown
    if dialogue and dialogue[0].encode() in unanswered:
        while dialogue[1].startswith("sk-") and termios.tcgetattr(terminal)[3] & termios.ECHO:
            time.sleep(0.01)
        os.write(terminal, dialogue[1].encode() + b"\n")
        dialogue, unanswered = dialogue[2:], b""
print("status", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
if dialogue:
    print("never asked:", dialogue[0])
