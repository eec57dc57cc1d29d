"""What a cell displays: its text goes to standard output, and its images go with the cell's result."""

import base64
import io
import struct
import sys
from typing import Any

from rlmlog.core.images import MAX_BASE64, MAX_PIXELS_A_SIDE, MEDIA_TYPES, MOST_IMAGES

images: list[dict[str, str]] = []
"""Since the last result."""


def take_image(bundle: dict[str, Any]) -> str | None:
    """Keep the image that is among a value's forms, and return the line that stands for it."""
    kind = next((kind for kind in MEDIA_TYPES if bundle.get(kind)), None)
    if kind is None:
        return None
    raw = bundle[kind] if isinstance(bundle[kind], bytes) else base64.b64decode(bundle[kind])
    data = base64.b64encode(raw).decode()
    is_too_wide = raw.startswith(b"\x89PNG") and max(struct.unpack("!II", raw[16:24].ljust(8))) > MAX_PIXELS_A_SIDE
    if len(data) > MAX_BASE64 or is_too_wide:
        return f"[image not shown: it is over {MAX_BASE64 * 3 / 2**22} MiB or {MAX_PIXELS_A_SIDE:,} pixels a side]"
    if len(images) >= MOST_IMAGES:
        return f"[image not shown: a cell may show {MOST_IMAGES}]"
    images.append({"media_type": kind, "data": data})
    return f"[image {len(images)}]"


class FigureHook:
    """Makes `pyplot.show` display its figures. `MPLBACKEND` would also reach programs that cannot import rlmlog."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name == "matplotlib.pyplot" and (options := sys.modules["matplotlib"].rcParams)["backend"] == "agg":
            options["backend"] = "module://rlmlog.adapters.kernel.figures"


def figure_as_png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
    return file.getvalue()
