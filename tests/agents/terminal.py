"""Drives a full-screen program as its user would, by what an emulated terminal shows.

    terminal.py [--cast FILE] STEP... -- COMMAND...

A step is `see REGEX`, which waits for that on the screen; `type TEXT`, which types it, waits for its echo
and presses Enter; or `run COMMAND`, which runs that in bash meanwhile. The exit status is the program's.
--cast records the run as an asciicast.
"""

import codecs
import contextlib
import fcntl
import json
import os
import pty
import re
import select
import shlex
import struct
import subprocess
import sys
import termios
import time

import pyte

COLUMNS, ROWS = 100, 32
PATIENCE = 50 * int(os.environ.get("SLOW") or 1)
# A program takes an Enter that comes sooner after other keys for part of a paste.
PAUSE_BEFORE_ENTER = 1
# Requests for keyboard modes and the like, which pyte would misread.
UNKNOWN = re.compile(r"\x1b\[[<=>][0-?]*[a-z]|\x1b\[\?[0-9;]*(?:[mnu]|\$p)|\x1b\[[0-9]* q|\x1b[P_].*?\x1b\\")
UNFINISHED = re.compile(r"\x1b(\[[0-?]*[ -/]*)?\Z")


class Screen(pyte.Screen):
    """Adds the alternate screen, which pyte lacks."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.stream, self.held, self.main = pyte.Stream(self), "", None

    def feed(self, text):
        text = self.held + text
        cut = unfinished.start() if (unfinished := UNFINISHED.search(text)) else len(text)
        self.held = text[cut:]
        self.stream.feed(UNKNOWN.sub("", text[:cut]))

    def set_mode(self, *modes, **flags):
        if 1049 in modes and not self.main:
            self.main = dict(self.buffer), self.cursor.x, self.cursor.y
            self.buffer.clear()
        super().set_mode(*modes, **flags)

    def reset_mode(self, *modes, **flags):
        if 1049 in modes and self.main:
            lines, self.cursor.x, self.cursor.y = self.main
            self.buffer.clear()
            self.buffer.update(lines)
            self.main = None
        super().reset_mode(*modes, **flags)

    def text(self):
        return "\n".join(
            "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip() for y in range(self.lines)
        )


class Terminal:
    def __init__(self, command, cast):
        self.pid, self.fd = pty.fork()
        if self.pid == 0:
            fcntl.ioctl(0, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
            os.execvpe(
                command[0], command, {**os.environ, "TERM": "xterm-256color", "COLORTERM": "truecolor"}
            )
        self.screen = Screen(COLUMNS, ROWS)
        self.screen.write_process_input = self.press
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.began, self.cast, self.is_open = time.monotonic(), cast, True
        self.record({"version": 2, "width": COLUMNS, "height": ROWS, "command": shlex.join(command)})

    def record(self, line):
        print(json.dumps(line), file=self.cast, flush=True)

    def press(self, keys):
        os.write(self.fd, keys.encode())

    def read(self):
        if not select.select([self.fd], [], [], 0.1)[0]:
            return
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self.fd, 1 << 16)
        self.is_open = bool(data)
        text = self.decoder.decode(data)
        self.record([round(time.monotonic() - self.began, 3), "o", text])
        self.screen.feed(text)

    def wait(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if not self.is_open or time.monotonic() > deadline:
                lines = "\n".join(filter(None, self.screen.text().splitlines()))
                sys.exit(f"{lines}\nterminal.py: gave up waiting for {what}")
            self.read()

    def see(self, pattern):
        self.wait(pattern, lambda: re.search(pattern, self.screen.text(), re.MULTILINE))

    def type(self, text):
        before = self.screen.text().count(text)
        self.press(text)
        self.wait(f"the echo of {text}", lambda: not text or self.screen.text().count(text) > before)
        until = time.monotonic() + PAUSE_BEFORE_ENTER
        self.wait("a pause", lambda: time.monotonic() > until)
        self.press("\r")

    def run(self, command):
        process = subprocess.Popen(["bash", "-euc", command])
        self.wait(command, lambda: process.poll() is not None)
        if process.returncode:
            sys.exit(f"terminal.py: {command} failed")

    def finish(self):
        self.wait("the program's end", lambda: not self.is_open)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def main():
    split = sys.argv.index("--")
    steps = list(zip(sys.argv[1:split:2], sys.argv[2:split:2], strict=True))
    with open(steps.pop(0)[1] if steps[0][0] == "--cast" else os.devnull, "w") as cast:
        terminal = Terminal(sys.argv[split + 1 :], cast)
        for action, operand in steps:
            {"see": terminal.see, "type": terminal.type, "run": terminal.run}[action](operand)
        return terminal.finish()


if __name__ == "__main__":
    sys.exit(main())
