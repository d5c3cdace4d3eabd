"""The HTTP that E2B's code interpreter SDKs speak. A refusal is plain text, which they show as it is."""

import json
import os
import select
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import unquote, urlsplit

from .contexts import DEFAULTS, HOME, Contexts
from .messages import Cell, Refusal

ADDRESS = ("127.0.0.1", 49999)
MAX_BODY_BYTES = 8 << 20
MAX_CODE_BYTES = 1 << 20
MAX_PATH_BYTES = 4095
MAX_NAME_BYTES = 128
MAX_VARIABLES = 1024
MAX_VARIABLES_BYTES = 120 << 10
SPELLINGS = {"py": "python", "python3": "python", "sh": "bash", "shell": "bash", "js": "javascript", "ts": "typescript"}

Body = dict[str, Any]


def invalid(why: str) -> Refusal:
    return Refusal(HTTPStatus.BAD_REQUEST, why)


def checked(what: str, value: object, limit: int) -> str:
    if not isinstance(value, str):
        raise invalid(f"{what} must be a string")
    try:
        size = len(value.encode())
    except UnicodeEncodeError:
        raise invalid(f"{what} has half a surrogate pair") from None
    if size > limit:
        raise invalid(f"{what} has {size} bytes; the limit is {limit}")
    if "\0" in value:
        raise invalid(f"{what} contains a NUL character")
    return value


def optional(body: Body, field: str, limit: int) -> str | None:
    return None if body.get(field) is None else checked(f"`{field}`", body[field], limit)


def language_of(body: Body) -> str:
    given = optional(body, "language", MAX_NAME_BYTES) or "python"
    language = SPELLINGS.get(given.lower(), given.lower())
    if language not in DEFAULTS:
        raise invalid(f"the language {given!r} is not supported: use one of {', '.join(DEFAULTS)}")
    return language


def directory_of(body: Body) -> str:
    cwd = os.path.normpath(os.path.join(HOME, optional(body, "cwd", MAX_PATH_BYTES) or ""))
    if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
        raise invalid(f"`cwd` {cwd!r} is not a directory that the user `user` can enter")
    return cwd


def variables_of(body: Body) -> dict[str, str]:
    variables = {} if body.get("env_vars") is None else body["env_vars"]
    if not isinstance(variables, dict) or len(variables) > MAX_VARIABLES:
        raise invalid(f"`env_vars` must be an object of up to {MAX_VARIABLES} strings")
    for name, value in variables.items():
        if not checked("a name in `env_vars`", name, 1024) or "=" in name:
            raise invalid("a name in `env_vars` is empty or contains `=`")
        checked(f"`env_vars.{name}`", value, MAX_VARIABLES_BYTES)
    checked("`env_vars`", "".join(name + value for name, value in variables.items()), MAX_VARIABLES_BYTES)
    return variables


class Handler(BaseHTTPRequestHandler):
    server: "Server"
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    has_left = False

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """The log is in memory, so it takes only failures."""

    def read_part(self, size: str, base: int, so_far: int) -> bytes:
        try:
            length = int(size, base)
        except ValueError:
            raise invalid("the body's length is not a number") from None
        if not 0 <= length <= MAX_BODY_BYTES - so_far:
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        return self.rfile.read(length)

    def read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self.read_part(self.headers.get("Content-Length", "0"), 10, 0)
        body = bytearray()
        while True:
            chunk = self.read_part(self.rfile.readline(256).decode("latin-1").partition(";")[0], 16, len(body))
            self.rfile.readline(256)
            if not chunk:
                return bytes(body)
            body += chunk

    def read_object(self) -> Body:
        try:
            body = json.loads(self.read_body() or b"{}")
        except (ValueError, RecursionError) as cause:
            raise invalid(f"the body is not JSON: {cause}") from None
        if not isinstance(body, dict):
            raise invalid("the body must be a JSON object")
        return body

    def begin(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def answer(self, status: HTTPStatus, content_type: str, text: str) -> None:
        body = text.encode()
        self.begin(status, {"Content-Type": content_type, "Content-Length": str(len(body))})
        self.wfile.write(body)

    def is_abandoned(self) -> bool:
        if not self.has_left:
            poll = select.poll()
            poll.register(self.connection, select.POLLRDHUP)
            self.has_left = bool(poll.poll(0))
        return self.has_left

    def send_chunk(self, data: bytes) -> None:
        try:
            if not self.has_left:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        except OSError:
            self.has_left = True

    def execute(self, body: Body) -> None:
        cell = Cell(checked("`code`", body.get("code"), MAX_CODE_BYTES), variables_of(body))
        id, contexts = optional(body, "context_id", MAX_NAME_BYTES), self.server.contexts
        if id is not None and body.get("language"):
            raise invalid("give `context_id` or `language`, not both")
        context = contexts.default(language_of(body)) if id is None else contexts.find(id)
        self.begin(HTTPStatus.OK, {"Content-Type": "application/x-ndjson", "Transfer-Encoding": "chunked"})
        for event in context.run(cell, self.is_abandoned):
            self.send_chunk(json.dumps(event).encode() + b"\n")
        self.send_chunk(b"")

    def route(self) -> None:
        contexts, body, path = self.server.contexts, self.read_object(), urlsplit(self.path).path
        reply: object = {}
        match [self.command, *map(unquote, path.strip("/").split("/"))]:
            case ["POST", "execute"]:
                return self.execute(body)
            case ["GET", "health"]:
                pass
            case ["GET", "contexts"]:
                reply = [context.describe() for context in contexts.all()]
            case ["POST", "contexts"]:
                reply = contexts.create(language_of(body), directory_of(body)).describe()
            case ["POST", "contexts", id, "restart"]:
                contexts.find(id).stop(for_good=False)
            case ["DELETE", "contexts", id]:
                contexts.remove(id)
            case _:
                raise Refusal(HTTPStatus.NOT_FOUND, f"there is no route {self.command} {path[:200]}")
        self.answer(HTTPStatus.OK, "application/json", json.dumps(reply))

    def serve(self) -> None:
        try:
            self.route()
        except Refusal as refusal:
            self.answer(refusal.status, "text/plain; charset=utf-8", str(refusal))

    do_GET = do_POST = do_DELETE = serve


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, contexts: Contexts) -> None:
        super().__init__(ADDRESS, Handler)
        self.contexts = contexts
