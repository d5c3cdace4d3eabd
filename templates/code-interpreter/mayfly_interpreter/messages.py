"""What passes between the server and a kernel."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any

STATE = Path("/dev/shm/mayfly-interpreter")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# One line of the reply to /execute.
Event = dict[str, Any]
Emit = Callable[[Event], None]
STARTED = "number_of_executions"
ENDED = "end_of_execution"


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, why: str) -> None:
        super().__init__(why)
        self.status = status


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback or f"{name}: {value}"}


def parse_environment(block: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0"))
    return {name: value for name, _, value in pairs if name}


@dataclass(frozen=True)
class Identity:
    """The sandbox that this is now. The server was started in a bake, and lives on in every clone."""

    boot_id: str
    environment: dict[str, str]

    @classmethod
    def read(cls) -> "Identity":
        boot_id, _, block = (STATE / "identity").read_bytes().partition(b"\n")
        if boot_id != BOOT_ID.read_bytes().strip():
            why = "the interpreter lacks this sandbox's environment: run `mayfly-interpreter` as the user `user`"
            raise Refusal(HTTPStatus.CONFLICT, why)
        return cls(boot_id.decode(), parse_environment(block))


@dataclass(frozen=True)
class Cell:
    code: str
    # For this cell alone.
    variables: dict[str, str]
    identity: Identity = field(default_factory=Identity.read)
