"""A LangGraph thread's values as numbered nodes, so that what its checkpoints have in common is stored once.

    ["value", data]          a string, or a small piece of plain data
    ["text", seq]            the text of a transcript event
    ["list", before, last]   a list, as a shorter list (or null) and one more item: lists share their beginnings
    ["dict", list]           keys and values in turn
    ["message", class, content, fields]
    ["ext", code, node]      an object as LangGraph's serializer takes it apart; only that serializer rebuilds it
    ["opaque", type, base64] whatever else the serializer makes

Nodes are plain JSON, so that `redact` and the masking of secrets reach all text in them.
"""

from base64 import b64decode, b64encode
from hashlib import sha256
from typing import Any

import msgspec
import ormsgpack
from langchain_core import messages
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from rlmlog.adapters.frameworks.view import SHARED_TEXT
from rlmlog.core.errors import StoreError

Node = list[Any]

_SMALL, _SMALL_FIELDS, _SMALL_OBJECT = 200, 1000, 8192
# Makes packing fail on anything but plain data.
_PLAIN = (
    ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_UUID
)
_ANY_KEYS = ormsgpack.OPT_NON_STR_KEYS
_ARRAY = 6  # The serializer's code for numpy arrays, which hold no text.
_CLASSES: dict[str, type[BaseMessage]] = {
    name: getattr(messages, name) for name in ("HumanMessage", "AIMessage", "SystemMessage", "ToolMessage")
}
_DEFAULTS = {
    kind: {
        name: None if field.is_required() or name == "id" else field.get_default(call_default_factory=True)
        for name, field in kind.model_fields.items()
    }
    for kind in _CLASSES.values()
}
_to_json, _from_json = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_pack, _unpack = ormsgpack.packb, ormsgpack.unpackb


class _Ext:
    def __init__(self, code: int, data: bytes) -> None:
        self.code, self.data = code, data


def is_transparent(serde: SerializerProtocol) -> bool:
    """Whether values may be taken apart and stored as readable text.

    Only with the default serializer. Any other, such as one that encrypts, must be given every value.
    """
    return type(serde) is JsonPlusSerializer


def _packed(value: Any) -> bytes | None:
    try:
        return _pack(value, option=_PLAIN)
    except TypeError:
        return None


def _key(node: Node) -> Any:
    if node[0] != "value":
        return tuple(node)
    return node[1] if type(node[1]) is str else _pack(node[1])


class Table:
    def __init__(self) -> None:
        self.nodes: dict[int, Node] = {}
        self.ids: dict[Any, int] = {}
        self.next = 0
        self.shortcuts: dict[bytes, int] = {}
        """Node ids by the packed bytes of a whole message or object, so that a repeat is not taken apart again."""
        self._messages: dict[int, tuple[type[BaseMessage], bytes]] = {}

    def extend(self, first: int, nodes: list[Node], texts: dict[int, str]) -> int:
        """Add nodes numbered from `first`, and return roughly how many bytes of memory they take."""
        size = 150 * len(nodes)
        for id, node in enumerate(nodes, first):
            if node[0] == "text":
                node = ["value", texts[node[1]]]
            key = _key(node)
            self.nodes[id], self.ids[key] = node, id
            size += 3 * len(node[2] if node[0] == "opaque" else key)
        self.next = first + len(nodes)
        return size

    def load(self, id: int, serde: SerializerProtocol, *, raw: bool = False) -> Any:
        """A fresh copy of the value. With `raw`, objects stay packed."""
        if id in self._messages:
            kind, fields = self._messages[id]
            return _message(kind, _unpack(fields))
        node = self._node(id)
        match node[0]:
            case "value":
                return node[1] if type(node[1]) is str else _unpack(_pack(node[1]))
            case "list":
                items = [node[2]]
                while node[1] is not None:
                    node = self._node(node[1])
                    items.append(node[2])
                return [self.load(item, serde, raw=raw) for item in reversed(items)]
            case "dict":
                flat = self.load(node[1], serde, raw=raw)
                return dict(zip(flat[::2], flat[1::2], strict=True))
            case "message":
                return self._load_message(id, node, serde)
            case "ext":
                ext = ormsgpack.Ext(node[1], _pack(self.load(node[2], serde, raw=True), option=_ANY_KEYS))
                return ext if raw else serde.loads_typed(("msgpack", _pack(ext)))
        if raw and node[1] == "msgpack":
            return _unpack(b64decode(node[2]), ext_hook=ormsgpack.Ext, option=_ANY_KEYS)
        value = serde.loads_typed((node[1], b64decode(node[2])))
        if isinstance(serde, EncryptedSerializer):
            self.shortcuts[_digest(serde, value)] = id
        return value

    def _load_message(self, id: int, node: Node, serde: SerializerProtocol) -> BaseMessage:
        kind = _CLASSES[node[1]]
        fields = {**_DEFAULTS[kind], **self.load(node[3], serde), "content": self.load(node[2], serde)}
        if (packed := _packed(fields)) is None:
            return kind.model_construct(
                **{name: value for name, value in fields.items() if value is not _DEFAULTS[kind].get(name)}
            )
        self._messages[id], self.shortcuts[packed] = (kind, packed), id
        return _message(kind, _unpack(packed))

    def _node(self, id: int) -> Node:
        if id not in self.nodes:
            raise StoreError(
                "this checkpoint needs an event that was erased: go back to an earlier one, or delete the thread"
            )
        return self.nodes[id]


def _message(kind: type[BaseMessage], fields: dict[str, Any]) -> BaseMessage:
    """Build a message without validation, which it passed when stored and which would take most of a read's time."""
    message = kind.__new__(kind)
    message.__setstate__(
        {
            "__dict__": fields,
            "__pydantic_fields_set__": set(fields),
            "__pydantic_extra__": {},
            "__pydantic_private__": None,
        }
    )
    return message


def _digest(serde: EncryptedSerializer, value: Any) -> bytes:
    """A hash of the plaintext, to recognise equal values although their ciphertexts differ. It is never stored."""
    kind, data = serde.serde.dumps_typed(value)
    return sha256(kind.encode() + data).digest()


class Draft:
    """The nodes that one commit adds. It leaves the table as it is, so a value that cannot be stored does no harm."""

    def __init__(self, table: Table, serde: SerializerProtocol) -> None:
        self.first = table.next
        self.nodes: list[Node] = []
        self.messages: list[BaseMessage] = []
        """The messages found in the values that may not be in the transcript yet."""
        self._table, self._serde = table, serde
        self._ids: dict[Any, int] = {}
        self._shortcuts: dict[bytes, int] = {}

    def finish(self, texts: dict[str, int]) -> dict[str, Any]:
        """The nodes as an event's data.

        `texts` has the seq of each text that this commit adds to the transcript. A node that repeats one becomes a
        reference to it.
        """
        for text, seq in texts.items():
            if text in self._ids and len(text) >= SHARED_TEXT:
                self.nodes[self._ids[text] - self.first] = ["text", seq]
        self._table.shortcuts.update(self._shortcuts)
        return {"first": self.first, "nodes": self.nodes}

    def add(self, value: Any) -> int:
        if is_transparent(self._serde):
            return self.plain(value)
        if type(value) is list and value:
            return self._list([self._sealed(item) for item in value])
        return self._sealed(value)

    def plain(self, value: Any, small: int = _SMALL) -> int:
        """Plain data of up to `small` bytes is kept in one piece."""
        kind = type(value)
        if kind in _DEFAULTS and not value.__pydantic_extra__:
            return self._message(value)
        if kind is str:
            return self._node(["value", value], value)
        if kind is _Ext:
            return self._ext(value)
        packed = None if kind is bytearray else _packed(value)
        if packed is not None and len(packed) <= small:
            if (id := self._table.ids.get(packed)) is not None:
                return id
            if _packed(data := _from_json(_to_json(_unpack(packed)))) == packed:
                return self._node(["value", data], _key(["value", data]))
        if kind in (list, tuple) and value:
            return self._list([self.plain(item) for item in value])
        if kind is dict and value and all(type(key) in (str, int) for key in value):
            return self._node(["dict", self._list([self.plain(part) for pair in value.items() for part in pair])])
        return self._object(value)

    def _message(self, message: BaseMessage) -> int:
        fields = message.__dict__
        packed = _packed(fields)
        id = self._table.shortcuts.get(packed or b"")
        if id is None or fields["id"] is None:
            self.messages.append(message)
        if id is None:
            defaults = _DEFAULTS[type(message)]
            rest = {
                name: value
                for name, value in fields.items()
                if name != "content" and _differs(value, defaults.get(name))
            }
            parts = self.plain(fields["content"]), self.plain(rest, _SMALL_FIELDS)
            id = self._shortcut(packed, self._node(["message", type(message).__name__, *parts]))
        return id

    def _object(self, value: Any) -> int:
        if isinstance(value, BaseMessage):
            self.messages.append(value)
        # A dict from inside an object may hold `_Ext` wrappers, which the serializer cannot pack.
        if type(value) is dict:
            value = {key: _repacked(item) for key, item in value.items()}
        kind, data = self._serde.dumps_typed(value)
        if kind == "msgpack" and type(ext := _unpack(data, ext_hook=_Ext, option=_ANY_KEYS)) is _Ext:
            return self._ext(ext)
        return self._opaque(kind, data)

    def _ext(self, ext: _Ext) -> int:
        if ext.code == _ARRAY:
            return self._opaque("msgpack", _pack(_repacked(ext)))
        key = bytes([ext.code]) + ext.data if len(ext.data) <= _SMALL_OBJECT else None
        if (id := self._table.shortcuts.get(key or b"")) is not None:
            return id
        inside = _unpack(ext.data, ext_hook=_Ext, option=_ANY_KEYS)
        return self._shortcut(key, self._node(["ext", ext.code, self.plain(inside)]))

    def _sealed(self, value: Any) -> int:
        if isinstance(value, BaseMessage):
            self.messages.append(value)
        digest = _digest(self._serde, value) if isinstance(self._serde, EncryptedSerializer) else None
        if (id := self._table.shortcuts.get(digest or b"")) is not None:
            return id
        return self._shortcut(digest, self._opaque(*self._serde.dumps_typed(value)))

    def _opaque(self, kind: str, data: bytes) -> int:
        return self._node(["opaque", kind, b64encode(data).decode()])

    def _list(self, items: list[int]) -> int:
        known, id = self._table.ids.get, None
        for item in items:
            key = ("list", id, item)
            id = known(key) or self._node(list(key), key)
        return id or 0

    def _node(self, node: Node, key: Any = None) -> int:
        key = tuple(node) if key is None else key
        id = self._table.ids.get(key, self._ids.get(key))
        if id is None:
            id = self._ids[key] = self.first + len(self.nodes)
            self.nodes.append(node)
        return id

    def _shortcut(self, key: bytes | None, id: int) -> int:
        if key is not None:
            self._shortcuts[key] = id
        return id


def _differs(value: Any, default: Any) -> bool:
    return type(value) is not type(default) or value != default


def _repacked(value: Any) -> Any:
    if type(value) is _Ext:
        return ormsgpack.Ext(value.code, value.data)
    if type(value) is dict:
        return {key: _repacked(item) for key, item in value.items()}
    return [_repacked(item) for item in value] if type(value) is list else value
