# mypy: allow-untyped-calls
"""A matplotlib backend that displays figures in the cell."""

from typing import Any

from IPython.display import display
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg

FigureCanvas = FigureCanvasAgg


def show(*_: Any, **__: Any) -> None:
    for number in pyplot.get_fignums():
        display(pyplot.figure(number))
    pyplot.close("all")
