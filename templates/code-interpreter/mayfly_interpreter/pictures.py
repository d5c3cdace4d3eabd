"""What a notebook does with charts and images, beyond what IPython does."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from e2b_charts import chart_figure_to_dict
from IPython.core.formatters import BaseFormatter
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from matplotlib.font_manager import FontManager, FontProperties, findfont
from PIL.Image import Image
from PIL.ImageOps import contain

CHART_TYPE = "e2b/chart"
# A chart with more points and shapes is given only as an image.
MAX_CHART_ELEMENTS = 20_000
# A cell that saves more images is converting files, and not showing them.
MAX_SAVED_IMAGES = 10
# A larger image that is saved is shown at this size, so that its result is not too large to send.
SHOWN_SIZE = (1024, 1024)


def count_elements(figure: Figure) -> int:
    count = 0
    for axes in figure.axes:
        count += len(axes.patches)
        count += sum(len(line.get_xydata()) for line in axes.lines)
        count += sum(len(collection.get_offsets()) for collection in axes.collections)
    return count


class ChartFormatter(BaseFormatter):  # type: ignore[misc]
    """Describes a figure's axes and points, as E2B's clients expect."""

    def __call__(self, value: object) -> dict[str, Any] | None:
        if not isinstance(value, Figure):
            return None
        try:
            description: dict[str, Any] = {}
            if count_elements(value) <= MAX_CHART_ELEMENTS:
                with warnings.catch_warnings(action="ignore"):
                    description = chart_figure_to_dict(value)
        except Exception:  # noqa: BLE001
            # The library fails on figures that it does not know. Their images are still given.
            return None
        return description or None


def keep_fallback_fonts() -> None:
    """Makes text fall back on the fonts that matplotlibrc lists after the first, whichever font the code chooses.

    Otherwise a style, or seaborn's theme, would turn other scripts into empty boxes again.
    """
    fallbacks = [findfont(FontProperties(family=[family])) for family in matplotlib.rcParams["font.family"][1:]]
    find_chosen = FontManager._find_fonts_by_props

    def find_with_fallbacks(*arguments: Any, **options: Any) -> list[str]:
        return list(dict.fromkeys([*find_chosen(*arguments, **options), *fallbacks]))

    FontManager._find_fonts_by_props = find_with_fallbacks


def show_saved_images() -> None:
    """Makes an image a result when a cell's own code saves it under a name, as E2B's clients expect."""
    shell = get_ipython()
    save: Callable[..., None] = Image.save
    shown: list[str] = []
    shell.events.register("pre_execute", shown.clear)

    @functools.wraps(save)
    def save_and_show(image: Image, fp: object, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        is_from_cell = sys._getframe(1).f_globals is shell.user_global_ns
        if is_from_cell and isinstance(fp, str | os.PathLike) and len(shown) < MAX_SAVED_IMAGES:
            shown.append(os.fspath(fp))
            display(contain(image, SHOWN_SIZE) if max(image.size) > max(SHOWN_SIZE) else image)

    Image.save = save_and_show


def link_to_plotly_script() -> None:
    """Makes plotly's HTML link to its script. By default it includes the script, which is too large for a result."""

    def choose_renderer() -> None:
        os.environ.setdefault("PLOTLY_RENDERER", "plotly_mimetype+notebook_connected")

    # The kernel takes on each sandbox's variables after it has started, so this is set again for each cell.
    get_ipython().events.register("pre_execute", choose_renderer)
