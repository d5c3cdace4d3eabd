"""The process of one context. It runs cells until the server goes."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType

from . import bash, javascript
from .messages import ENDED, STARTED, Cell, Emit, Event, Identity, error

MAX_EVENT_BYTES = 8 << 20


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
    if name == "TZ":
        time.tzset()


@contextlib.contextmanager
def lent(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    for name, value in variables.items():
        set_variable(name, value)
    try:
        yield
    finally:
        for name, old in before.items():
            set_variable(name, old)


class Kernel:
    def __init__(self, channel: Connection, execute: Callable[[str, Emit], None]) -> None:
        self.channel, self.execute = channel, execute
        self.identity = Identity("", dict(os.environ))
        self.pid = os.getpid()
        self.count = 0
        self.sending = threading.Lock()
        self.is_interruptible = False
        self.is_interrupt_due = False

    def interrupt(self, _number: int = signal.SIGINT, _frame: FrameType | None = None) -> None:
        # Half a message would spoil the channel.
        self.is_interrupt_due = self.is_interruptible and self.sending.locked()
        if self.is_interruptible and not self.is_interrupt_due:
            raise KeyboardInterrupt

    def emit(self, event: Event) -> None:
        # A process that the code has forked shares the channel, and not the lock.
        if os.getpid() != self.pid:
            return
        line = json.dumps(event).encode()
        if len(line) > MAX_EVENT_BYTES:
            why = f"the {event['type']} has {len(line)} bytes; the limit is {MAX_EVENT_BYTES}"
            line = json.dumps(error("OutputTooLarge", why)).encode()
        for stream in (sys.__stdout__, sys.__stderr__):
            if stream and not stream.closed:
                stream.flush()
        with self.sending:
            self.channel.send_bytes(line)
        if self.is_interrupt_due:
            signal.raise_signal(signal.SIGINT)

    def become(self, identity: Identity) -> None:
        """Leaves alone the variables that are the same as before, since the code may have changed them."""
        old, new = self.identity.environment, identity.environment
        for name in old.keys() | new.keys():
            if old.get(name) != new.get(name):
                set_variable(name, new.get(name))
        sys.path[1:1] = [path for path in new.get("PYTHONPATH", "").split(":") if path not in sys.path]
        if identity.boot_id != self.identity.boot_id:
            random.seed()
            sys.modules["numpy.random"].seed()
        self.identity = identity

    def run(self, cell: Cell) -> None:
        self.become(cell.identity)
        # The server tries each first kernel with an empty cell.
        self.count += bool(cell.code)
        signal.signal(signal.SIGINT, self.interrupt)
        with lent(cell.variables):
            try:
                self.is_interruptible = True
                self.emit({"type": STARTED, "execution_count": self.count})
                self.execute(cell.code, self.emit)
                self.is_interruptible = False
            except KeyboardInterrupt:
                self.is_interruptible = False
                self.emit(error("KeyboardInterrupt", "the code was interrupted"))
        if os.getpid() != self.pid:
            os._exit(0)
        self.emit({"type": ENDED})


def executor_of(language: str) -> Callable[[str, Emit], None]:
    # Here, so that the server does not import the libraries.
    from . import notebook

    match language:
        case "bash":
            return bash.execute
        case "javascript":
            return javascript.Script().execute_javascript
        case "typescript":
            return javascript.Script().execute_typescript
        case _:
            return notebook.adopt()


def serve(language: str, cwd: str, channel: Connection, stdout: Connection, stderr: Connection) -> None:
    os.setsid()
    for pipe, number in ((stdout, 1), (stderr, 2)):
        os.dup2(pipe.fileno(), number)
        pipe.close()
    os.set_inheritable(channel.fileno(), False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # When memory runs out, a kernel goes before the server does.
    Path("/proc/self/oom_score_adj").write_text("500")
    # The code would inherit the server's way, whose processes cannot see a cell's functions.
    multiprocessing.set_start_method(None, force=True)
    os.chdir(cwd)
    sys.path.insert(0, "")
    kernel = Kernel(channel, executor_of(language))
    while True:
        try:
            cell = channel.recv()
        except EOFError:
            os.killpg(0, signal.SIGKILL)
        kernel.run(cell)
