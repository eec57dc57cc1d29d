"""The images that a cell displays. A tool result keeps them in `body.data["images"]`."""

from typing import Any

from msgspec import Struct

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
# The strictest provider's limits, which also bound a request's size.
MOST_IMAGES = 8
MAX_BASE64 = 5 * 2**20
MAX_PIXELS_A_SIDE = 8000
IMAGE_TOKENS = 1600


class Image(Struct, frozen=True):
    media_type: str
    data: str
    """In base64."""

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


def images_in(data: Any) -> list[Image]:
    """A result's data may be a caller's own, or partly erased."""
    found = data.get("images") if isinstance(data, dict) else None
    return [
        Image(one["media_type"], one["data"])
        for one in (found if isinstance(found, list) else ())
        if isinstance(one, dict) and one.get("media_type") in MEDIA_TYPES and isinstance(one.get("data"), str)
    ]
