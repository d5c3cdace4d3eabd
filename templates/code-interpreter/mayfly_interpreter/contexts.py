"""Contexts. Each has a kernel's process, which is replaced if it dies, and runs one cell at a time."""

import codecs
import contextlib
import json
import multiprocessing
import os
import queue
import signal
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from http import HTTPStatus
from multiprocessing.connection import wait
from pathlib import Path

from . import kernel
from .messages import ENDED, STARTED, Cell, Event, Refusal, error

HOME = "/home/user"
MAX_CONTEXTS = 64
# The id of each language's default context.
DEFAULTS = {"python": "default", "bash": "bash", "javascript": "javascript", "typescript": "typescript"}
# How long interrupted code may take to stop.
INTERRUPT_SECONDS = 15
POLL_SECONDS = 0.2
PIPE_BYTES = 65536
LOST = "its variables are lost, and the context starts afresh"

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([f"{__package__}.kernel", f"{__package__}.notebook"])


def count_oom_kills() -> int:
    """Gives how many of the guest's processes have been killed for lack of memory."""
    figures = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(figures["oom_kill"])


def describe_exit(code: int, oom_kills_before: int) -> str:
    if code == -signal.SIGKILL and count_oom_kills() > oom_kills_before:
        return "ran out of memory (give the sandbox a larger `memory_mb`)"
    return f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"


class Process:
    """A kernel, and a thread that reads it even between cells, so that nothing in the background blocks on a write."""

    def __init__(self, language: str, cwd: str) -> None:
        self.oom_kills_before = count_oom_kills()
        self.channel, theirs = FORKS.Pipe()
        (stdout, their_stdout), (stderr, their_stderr) = FORKS.Pipe(duplex=False), FORKS.Pipe(duplex=False)
        self.process = FORKS.Process(target=kernel.serve, args=(language, cwd, theirs, their_stdout, their_stderr))
        with theirs, their_stdout, their_stderr:
            self.process.start()
        decoder = codecs.getincrementaldecoder("utf-8")
        self.streams = {stdout: ("stdout", decoder("replace")), stderr: ("stderr", decoder("replace"))}
        self.events: queue.Queue[Event] = queue.Queue(maxsize=8)
        self.is_heard = False
        self.cause: str | None = None
        # How it ended, once it has and all its events are in the queue.
        self.ending: str | None = None
        threading.Thread(target=self.pump, daemon=True).start()

    def tell(self, event: Event) -> None:
        if self.is_heard:
            self.is_heard = event["type"] != ENDED
            self.events.put(event)

    def read_streams(self) -> None:
        for pipe in [pipe for pipe in self.streams if pipe.poll()]:
            (name, decoder), data = self.streams[pipe], os.read(pipe.fileno(), PIPE_BYTES)
            if text := decoder.decode(data, final=not data):
                self.tell({"type": name, "text": text, "timestamp": time.time_ns()})
            if not data:
                del self.streams[pipe]
                pipe.close()

    def pump(self) -> None:
        try:
            while True:
                ready = wait([self.channel, self.process.sentinel, *self.streams])
                # What was printed before a message goes before it.
                self.read_streams()
                if self.channel in ready:
                    self.tell(json.loads(self.channel.recv_bytes(kernel.MAX_EVENT_BYTES)))
                elif self.process.sentinel in ready:
                    break
        except (EOFError, ConnectionResetError):
            self.process.join(INTERRUPT_SECONDS)
        finally:
            self.signal(signal.SIGKILL)
            self.process.join()
            self.ending = self.cause or describe_exit(self.process.exitcode or 0, self.oom_kills_before)

    def signal(self, number: int) -> None:
        """Reaches what it has started too."""
        if self.process.pid and not self.ending:
            try:
                os.killpg(self.process.pid, number)
            except ProcessLookupError:
                # It has not made its group yet, or is gone.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.process.pid, number)

    def kill(self, cause: str) -> None:
        self.cause = cause
        self.signal(signal.SIGKILL)

    def run(self, cell: Cell, is_abandoned: Callable[[], bool]) -> Generator[Event, None, bool]:
        """Returns whether it has survived."""
        self.is_heard = True
        # The death of the process is reported below.
        with contextlib.suppress(ConnectionError):
            self.channel.send(cell)
        has_started, deadline = False, None
        while not (self.ending and self.events.empty()):
            if deadline is None and has_started and is_abandoned():
                self.signal(signal.SIGINT)
                deadline = time.monotonic() + INTERRUPT_SECONDS
            elif deadline is not None and time.monotonic() > deadline:
                self.kill("was killed, because its code went on after an interrupt")
            try:
                event = self.events.get(timeout=POLL_SECONDS)
            except queue.Empty:
                continue
            has_started = has_started or event["type"] == STARTED
            yield event
            if event["type"] == ENDED:
                return True
        yield error("KernelDied", f"the kernel {self.ending}: {LOST}")
        yield {"type": ENDED}
        return False


class Context:
    def __init__(self, id: str, language: str, cwd: str) -> None:
        self.id, self.language, self.cwd = id, language, cwd
        self.turn = threading.Lock()
        # Guards the two below, and is never held while code runs.
        self.lock = threading.Lock()
        self.process: Process | None = Process(language, cwd)
        self.is_removed = False

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def stop(self, for_good: bool) -> None:
        """The next cell gets a new process."""
        with self.lock:
            if self.process:
                self.process.kill("was stopped by a request")
            self.process, self.is_removed = None, self.is_removed or for_good

    def run(self, cell: Cell, is_abandoned: Callable[[], bool]) -> Iterator[Event]:
        """It must be read to its end. Once the caller has gone, the code is interrupted, or is never started."""
        while not self.turn.acquire(timeout=POLL_SECONDS):
            if is_abandoned():
                return
        try:
            if is_abandoned():
                return
            with self.lock:
                ending = self.process.ending if self.process else None
                if not self.is_removed and (ending or not self.process):
                    self.process = Process(self.language, self.cwd)
                process = self.process
            if not process:
                yield error("ContextRemoved", f"context {self.id} was removed before this code's turn")
                yield {"type": ENDED}
                return
            if ending:
                yield {"type": "stderr", "text": f"The last kernel {ending}: {LOST}.\n", "timestamp": time.time_ns()}
            if not (yield from process.run(cell, is_abandoned)) and not is_abandoned():
                # This caller has been told, so the next need not be.
                self.stop(for_good=False)
        finally:
            self.turn.release()


class Contexts:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_id: dict[str, Context] = {}

    def create(self, language: str, cwd: str = HOME, id: str | None = None) -> Context:
        with self.lock:
            if len(self.by_id) >= MAX_CONTEXTS:
                raise Refusal(HTTPStatus.CONFLICT, f"there are {MAX_CONTEXTS} contexts already: remove one")
            context = Context(id or str(uuid.uuid4()), language, cwd)
            self.by_id[context.id] = context
            return context

    def default(self, language: str) -> Context:
        with self.lock:
            return self.by_id.get(DEFAULTS[language]) or self.create(language, id=DEFAULTS[language])

    def find(self, id: str) -> Context:
        with self.lock:
            if id not in self.by_id:
                raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {id[:128]!r}")
            return self.by_id[id]

    def all(self) -> list[Context]:
        with self.lock:
            return list(self.by_id.values())

    def remove(self, id: str) -> None:
        with self.lock:
            self.find(id).stop(for_good=True)
            del self.by_id[id]
