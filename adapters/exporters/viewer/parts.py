"""The pieces of text, data and pictures that an entry of a transcript is made of."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rlmlog.adapters.exporters.json_text import as_json
from rlmlog.adapters.presentation.event_words import thinking_of
from rlmlog.adapters.presentation.plain_text import readable
from rlmlog.core import events
from rlmlog.core.images import MEDIA_TYPES, Image
from rlmlog.core.tool_arguments import parse_arguments

Style = Literal["prose", "code", "folded", "image"]
_DATA_URL = re.compile(r"data:(image/\w+);base64,")
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]+=*\s*")
_TYPE_KEYS = ("media_type", "mimeType", "mime_type", "mime")
_DATA_HEADINGS = {
    "session_started": "Settings",
    "configured": "Settings",
    "prompt_set": "Tool",
    "compacted": "Children",
}


class Link(Struct, omit_defaults=True):
    """To event `seq`, or to its tool call number `call`, in the transcript of `agent` or else of the event's own.

    With no `seq`, to the start of that transcript. With no `label`, the agent's name is shown.
    """

    label: str
    seq: int = 0
    agent: str | None = None
    call: int | None = None
    bad: bool = False


class Part(Struct, omit_defaults=True):
    """An image's text is its data URL. `more` counts the characters that were left out to keep an answer small."""

    style: Style
    text: str
    heading: str = ""
    tool: str = ""
    links: list[Link] = []
    more: int = 0


def text_parts(style: Style, text: str, heading: str = "") -> list[Part]:
    return [Part(style, readable(text.rstrip()), heading)] if text.strip() else []


def arguments_of(call: events.ToolCall) -> str:
    """A string argument is shown as its own text, not as escaped JSON."""
    arguments = parse_arguments(call.arguments)
    if not arguments:
        return readable(call.arguments)
    if isinstance(code := arguments.get("code"), str) and len(arguments) == 1:
        return readable(code)
    values = ((key, value if isinstance(value, str) else as_json(value).decode()) for key, value in arguments.items())
    return readable("\n".join(f"{key}: {value}" for key, value in values))


def data_parts(event: events.Event) -> list[Part]:
    data, parts = event.body.data, text_parts("folded", thinking_of(event), "Thinking")
    if parts and isinstance(data, dict):
        data = {key: value for key, value in data.items() if key != "thinking"} or None
    if data is None or isinstance(event, events.StatusChanged):
        return parts
    images: list[Image] = []
    data = _without_images(data, images)
    parts += [Part("image", image.url, f"Image {number}") for number, image in enumerate(images, 1)]
    text = data if isinstance(data, str) else msgspec.json.format(as_json(data)).decode()
    style: Style = "code" if isinstance(event, events.McpCalled | events.McpReturned) else "folded"
    return parts + text_parts(style, text, _DATA_HEADINGS.get(event.type, "Data") * (style == "folded"))


def _without_images(data: Any, images: list[Image]) -> Any:
    """Providers and agents all keep a picture as a data URL, or as base64 beside its media type."""

    def taken(media_type: object, encoded: object) -> str | None:
        if media_type not in MEDIA_TYPES or not isinstance(encoded, str) or not _BASE64.fullmatch(encoded):
            return None
        images.append(Image(str(media_type), encoded))
        return f"[image {len(images)}]"

    if isinstance(data, str) and (start := _DATA_URL.match(data)):
        return taken(start[1], data[start.end() :]) or data
    if isinstance(data, list):
        return [_without_images(item, images) for item in data]
    if isinstance(data, dict):
        media_type = next((data[key] for key in _TYPE_KEYS if key in data), None)
        return {
            key: (key in ("data", "base64") and taken(media_type, value)) or _without_images(value, images)
            for key, value in data.items()
        }
    return data
