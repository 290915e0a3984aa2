"""A real pseudo-terminal for a command."""

import codecs
import contextlib
import fcntl
import os
import re
import signal
import struct
import termios

import pytest

COLUMNS = 40


def take_the_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # ignored if the tests run in the background


class Terminal:
    def __init__(self, sandbox, *args):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, COLUMNS, 0, 0))
        self.client = sandbox.start(
            *args,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env={**sandbox.env, "TERM": "xterm"},
            start_new_session=True,
            preexec_fn=take_the_terminal,
        )
        os.close(slave)
        self.text = ""
        self._decode = codecs.getincrementaldecoder("utf-8")().decode

    def expect(self, pattern):
        while not re.search(pattern, self.text):
            self.text += self._decode(os.read(self.master, 65536))

    def type(self, keys):
        os.write(self.master, keys)

    def finish(self):
        with contextlib.suppress(OSError):  # Linux's way to say that the other side has closed
            while data := os.read(self.master, 65536):
                self.text += self._decode(data)
        return self.client.wait()

    def screen(self):
        """The lines as they are left after each was erased and drawn again."""
        lines = (line.split("\r\x1b[K")[-1] for line in self.text.split("\r\n"))
        return [re.sub(r"\x1b\[\d+m", "", line) for line in lines]


@pytest.fixture
def terminal(sandbox):
    opened = []

    def start(*args):
        opened.append(Terminal(sandbox, *args))
        return opened[-1]

    yield start
    for each in opened:
        os.close(each.master)
