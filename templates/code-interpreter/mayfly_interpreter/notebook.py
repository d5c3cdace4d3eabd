"""Cells of Python, run by IPython. Importing this loads the libraries and uses each once, which is slow."""

import base64
import gc
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy.random
import pandas
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import pictures
from .messages import STATE, Emit, Event, error

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    pictures.CHART_TYPE: "chart",
}
# A larger table, list or dictionary is given only as it is displayed.
MAX_VALUES = 100_000
MAX_JSON_BYTES = 1 << 20
REHEARSAL = """
import matplotlib.pyplot, pandas
matplotlib.pyplot.plot([1, 2])
pandas.DataFrame({"a": [1.5]})
"""


def plain_number(value: object) -> object:
    """Gives the Python value of one of NumPy's numbers or arrays, which `json` does not know."""
    if isinstance(value, numpy.generic | numpy.ndarray) and value.size <= MAX_VALUES:
        return value.tolist()
    raise TypeError(f"{type(value)} has no form in JSON")


def as_json(value: object) -> Any:
    """None if it has no such form, or is too large."""
    try:
        text = json.dumps(value, allow_nan=False, default=plain_number)
    except (TypeError, ValueError, RecursionError):
        return None
    return json.loads(text) if len(text) <= MAX_JSON_BYTES else None


def result(bundle: dict[str, Any], is_main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main}
    for mime, value in bundle.items():
        if isinstance(value, bytes):
            value = base64.b64encode(value).decode()
        elif not isinstance(value, str):
            value = as_json(value)
        if mime in FORMATS:
            event[FORMATS[mime]] = value
        else:
            event.setdefault("extra", {})[mime] = value
    return event


def plain_forms(value: object) -> Event:
    """What E2B's clients expect of a cell's value, beyond what IPython displays."""
    if type(value) is str:
        return {"text": value}
    if isinstance(value, list | dict) and len(value) <= MAX_VALUES:
        return {"json": as_json(value)}
    if isinstance(value, pandas.DataFrame) and value.size <= MAX_VALUES:
        rows = json.loads(value.to_json(orient="values", date_format="iso", double_precision=15, default_handler=str))
        return {"data": as_json({str(name): [row[at] for row in rows] for at, name in enumerate(value.columns)})}
    return {}


class Hook(DisplayHook):  # type: ignore[misc]
    """Takes the value of a cell's last expression."""

    def write_output_prompt(self) -> None:
        """There is no prompt."""

    def compute_format_data(self, value: object) -> Any:
        self.value = value
        return super().compute_format_data(value)

    def write_format_data(self, bundle: dict[str, Any], _metadata: object = None) -> None:
        value, self.value = self.value, None
        self.shell.emit(result(bundle, is_main=True) | plain_forms(value))


class Publisher(DisplayPublisher):  # type: ignore[misc]
    """Takes what `display` is given, and charts."""

    def publish(self, data: dict[str, Any], *_arguments: object, **_options: object) -> None:
        self.shell.emit(result(data, is_main=False))

    def clear_output(self, wait: bool = False) -> None:
        """What has been sent cannot be taken back."""


class Shell(InteractiveShell):  # type: ignore[misc]
    emit: Emit
    has_failed = False
    system = InteractiveShell.system_raw

    def enable_gui(self, gui: str | None = None) -> None:
        """Inline charts need no event loop."""

    def ask_exit(self) -> None:
        raise SystemExit

    def _showtraceback(self, kind: type[BaseException], value: BaseException, lines: list[str]) -> None:
        self.has_failed = True
        self.emit(error(kind.__name__, str(value), self.InteractiveTB.stb2text(lines)))

    def execute(self, code: str, emit: Emit) -> None:
        self.emit, self.has_failed = emit, False
        # An earlier cell or a command may have installed something.
        importlib.invalidate_caches()
        outcome = self.run_cell(code, store_history=True)
        # IPython only prints some, such as the misuse of a magic.
        failure = outcome.error_before_exec or outcome.error_in_exec
        if failure is not None and not self.has_failed:
            emit(error(type(failure).__name__, str(failure)))


def prepare() -> Shell:
    config = Config(
        HistoryManager={"enabled": False},
        # IPython would keep every cell's value alive.
        InteractiveShell={"colors": "NoColor", "xmode": "Plain", "cache_size": 0, "separate_in": ""},
    )
    shell: Shell = Shell.instance(
        config=config, ipython_dir=str(STATE / "ipython"), displayhook_class=Hook, display_pub_class=Publisher
    )
    shell.enable_matplotlib("inline")
    formatters = shell.display_formatter.formatters
    formatters[pictures.CHART_TYPE] = pictures.ChartFormatter(parent=shell.display_formatter)
    pictures.keep_fallback_fonts()
    pictures.show_saved_images()
    pictures.link_to_plotly_script()
    events: list[Event] = []
    shell.execute(REHEARSAL, events.append)
    if not any("png" in event and event.get("chart") for event in events):
        raise RuntimeError(f"no chart was drawn: {events}")
    shell.reset()
    # A collection in a fork would otherwise copy every page.
    gc.collect()
    gc.freeze()
    return shell


OWN_MAIN = sys.modules["__main__"]
SHELL = prepare()
sys.modules["__main__"] = OWN_MAIN


def adopt() -> Callable[[str, Emit], None]:
    """For a new fork. `pickle` looks for a cell's functions in `__main__`."""
    sys.modules["__main__"] = SHELL.user_module
    return SHELL.execute
