"""Cells of JavaScript and TypeScript. A context's first cell starts Node.js, so that no two sandboxes share its state."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from typing import NoReturn

from .messages import ENDED, Emit, error

RUNNER = Path(__file__).with_name("javascript.js")
# In a script that is given as an argument, `require` and `import` look for packages from the working directory.
STARTER = "require(process.argv[1]).serve(Number(process.argv[2]), require, (name, options) => import(name, options))"
# An import that a cell does not use is kept for the next cell.
TYPESCRIPT_OPTIONS = '{"compilerOptions": {"verbatimModuleSyntax": true}}'


class Node:
    """A process of Node.js, which takes a line for each cell and answers with a line for each event."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            argv = ["/usr/bin/node", "--eval", STARTER, str(RUNNER), str(theirs.fileno())]
            self.process = subprocess.Popen(argv, pass_fds=[theirs.fileno()])
            self.channel = ours.makefile("rwb")

    def run(self, code: str, emit: Emit) -> None:
        # Node.js gets each interrupt too, and answers it. Half an answer left unread would spoil the next cell's.
        handler = signal.signal(signal.SIGINT, lambda _number, _frame: None)
        try:
            self.channel.write(json.dumps({"code": code, "env": dict(os.environ)}).encode() + b"\n")
            self.channel.flush()
            for line in self.channel:
                event = json.loads(line)
                if event["type"] == ENDED:
                    return
                emit(event)
        except ConnectionError:
            pass
        finally:
            signal.signal(signal.SIGINT, handler)
        self.end_likewise()

    def end_likewise(self) -> NoReturn:
        """Ends the kernel as Node.js has ended, since the context's variables went with it."""
        code = self.process.wait()
        if code == -signal.SIGKILL:
            signal.raise_signal(signal.SIGKILL)
        os._exit(code if code >= 0 else 128 - code)


class Script:
    def __init__(self) -> None:
        self.node: Node | None = None

    def execute_javascript(self, code: str, emit: Emit) -> None:
        self.node = self.node or Node()
        self.node.run(code, emit)

    def execute_typescript(self, code: str, emit: Emit) -> None:
        """The types are removed, and not checked."""
        argv = ["/usr/bin/esbuild", "--loader=ts", "--target=node20", "--charset=utf8", "--log-level=error"]
        argv += ["--color=false", f"--tsconfig-raw={TYPESCRIPT_OPTIONS}"]
        stripped = subprocess.run(argv, input=code, capture_output=True, encoding="utf-8", check=False)
        if stripped.returncode == 0:
            self.execute_javascript(stripped.stdout, emit)
        else:
            summary = stripped.stderr.partition("\n")[0].removeprefix("✘ [ERROR] ")
            emit(error("SyntaxError", summary, stripped.stderr))
