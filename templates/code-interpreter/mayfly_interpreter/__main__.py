import os
import traceback

from .contexts import Contexts
from .messages import STATE, Cell
from .server import Server


def main() -> None:
    contexts = Contexts()
    server = Server(contexts)
    for event in contexts.default("python").run(Cell("", {}), is_abandoned=lambda: False):
        if event["type"] == "error":
            raise RuntimeError(f"the first context does not work: {event}")
    # E2B's clients expect to find this one listed.
    contexts.default("javascript")
    (STATE / "ready").touch()
    server.serve_forever(poll_interval=3600)


try:
    main()
except BaseException:  # noqa: BLE001
    traceback.print_exc()
    # An orderly exit would wait for the kernels, which end only after this does.
    os._exit(1)
