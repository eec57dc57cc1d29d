"""A LangGraph thread's values as numbered nodes, so that what its checkpoints have in common is stored once.

    ["value", data]          a string, or a small piece of plain data
    ["text", seq]            the text of a transcript event
    ["list", before, last]   a list, as a shorter list (or null) and one more item: lists share their beginnings
    ["join", list]           a long list, as the list of its pieces: an edit anywhere changes only one piece
    ["dict", list]           keys and values in turn
    ["message", class, content, fields]
    ["ext", code, node]      an object as LangGraph's serializer takes it apart; only that serializer rebuilds it
    ["opaque", type, base64] whatever else the serializer makes

Nodes are plain JSON, so that `redact` and the masking of secrets reach all text in them. That is also why a string is
never cut into pieces: a text that lay across a cut would not be found.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from operator import attrgetter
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
_WHOLE_HEADER = 2**16
_LONGEST_PIECE, _PRIME = 32, 65521
_BLOCK = 32
# By a node's kind, where it has the ids of other nodes.
_PARTS = {"list": (1, 2), "join": (1,), "dict": (1,), "message": (2, 3), "ext": (2,)}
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
_fields_of, _extra_of, _set = attrgetter("__dict__"), attrgetter("__pydantic_extra__"), object.__setattr__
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


def _packed_message(value: Any) -> bytes | None:
    return _packed(value.__dict__) if type(value) in _DEFAULTS and not value.__pydantic_extra__ else None


def _packed_messages(values: Sequence[Any]) -> bytes | None:
    if _DEFAULTS.keys() >= set(map(type, values)) and not any(map(_extra_of, values)):
        return _packed(list(map(_fields_of, values)))
    return None


def _sendable(text: str) -> str:
    """Half a surrogate pair comes back as "?", as from LangGraph's serializer: no model's client could send it."""
    return text if text.isascii() else text.encode(errors="replace").decode()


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
        self.blocks: dict[int, tuple[bytes, list[int]]] = {}
        """By where it starts in its list, the packed bytes of a block of messages, and their node ids."""
        self._messages: dict[int, tuple[type[BaseMessage], bytes]] = {}

    def extend(self, first: int, nodes: list[Node | None], texts: dict[int, str]) -> int:
        """Add nodes numbered from `first`, and return roughly how many bytes of memory they take."""
        size = 150 * len(nodes)
        for id, node in enumerate(nodes, first):
            if node is None:  # It was pruned.
                continue
            if node[0] == "text":
                node = ["value", texts[node[1]]]
            key = _key(node)
            self.nodes[id], self.ids[key] = node, id
            size += 4 * len(node[2] if node[0] == "opaque" else key)
        self.next = first + len(nodes)
        return size

    def reachable(self, roots: Iterable[int]) -> set[int]:
        found: set[int] = set()
        pending = list(roots)
        while pending:
            if (id := pending.pop()) not in found and (node := self.nodes.get(id)):
                found.add(id)
                pending += [node[index] for index in _PARTS.get(node[0], ())]
        return found

    def reuse_only(self, ids: set[int]) -> None:
        self.ids = {key: id for key, id in self.ids.items() if id in ids}
        self.shortcuts = {key: id for key, id in self.shortcuts.items() if id in ids}
        self.blocks = {}

    def load(self, id: int, serde: SerializerProtocol, *, raw: bool = False) -> Any:
        """A fresh copy of the value. With `raw`, objects stay packed."""
        if id in self._messages:
            kind, fields = self._messages[id]
            return _message(kind, _unpack(fields))
        node = self._node(id)
        match node[0]:
            case "value":
                return _sendable(node[1]) if type(node[1]) is str else _unpack(_pack(node[1]))
            case "list" | "join":
                return [self.load(item, serde, raw=raw) for item in self._items(id)]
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
            if (packed := _packed_message(value)) is not None:
                self._messages[id] = type(value), packed
            self.shortcuts[packed or _digest(*serde.serde.dumps_typed(value))] = id
        return value

    def _items(self, id: int) -> list[int]:
        node = self._node(id)
        if node[0] == "join":
            return [item for piece in self._items(node[1]) for item in self._items(piece)]
        items = [node[2]]
        while node[1] is not None:
            node = self._node(node[1])
            items.append(node[2])
        return items[::-1]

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
    message = object.__new__(kind)
    _set(message, "__dict__", fields)
    _set(message, "__pydantic_fields_set__", set(fields))
    _set(message, "__pydantic_extra__", {})
    _set(message, "__pydantic_private__", None)
    return message


def _digest(kind: str, data: bytes) -> bytes:
    """A hash of the plaintext, to recognise equal values although their ciphertexts differ. It is never stored."""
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
        return self._list(self._items(value, self._sealed)) if type(value) is list and value else self._sealed(value)

    def header(self, value: list[Any]) -> int:
        """In one piece if it can be, since little of it repeats."""
        return self.plain(value, _WHOLE_HEADER) if is_transparent(self._serde) else self._sealed(value, _WHOLE_HEADER)

    def plain(self, value: Any, small: int = _SMALL) -> int:
        """Plain data of up to `small` bytes is kept in one piece."""
        kind = type(value)
        if kind in _DEFAULTS and not value.__pydantic_extra__:
            return self._message(value)
        if kind is str:
            return self._node(["value", value], value)
        if kind is _Ext:
            return self._ext(value)
        # Each item takes a byte or more.
        is_long = kind in (list, tuple, dict) and len(value) > small
        packed = None if is_long or kind is bytearray else _packed(value)
        if packed is not None and len(packed) <= small:
            if (id := self._table.ids.get(packed)) is not None:
                return id
            if _packed(data := _from_json(_to_json(_unpack(packed)))) == packed:
                return self._node(["value", data], _key(["value", data]))
        if kind in (list, tuple) and value:
            return self._list(self._items(value, self.plain))
        if kind is dict and value and all(type(key) in (str, int) for key in value):
            return self._node(["dict", self._list([self.plain(part) for pair in value.items() for part in pair])])
        return self._object(value)

    def _items(self, values: Sequence[Any], add: Callable[[Any], int]) -> list[int]:
        """Any message may have been changed in place, so all are compared, but a block of them at a time."""
        ids: list[int] = []
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            packed = _packed_messages(block) if len(block) == _BLOCK else None
            was, known = self._table.blocks.get(start, (b"", []))
            if packed != was:
                known = list(map(add, block))
                if packed is not None and max(known) < self.first and all(message.id for message in block):
                    self._table.blocks[start] = packed, known
            ids += known
        return ids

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

    def _sealed(self, value: Any, small: int = _SMALL_FIELDS) -> int:
        digest = None
        if isinstance(self._serde, EncryptedSerializer) and (digest := _packed_message(value)) is None:
            kind, data = self._serde.serde.dumps_typed(value)
            if len(data) > small and type(value) is list:
                return self._list(self._items(value, self._sealed))
            if len(data) > small and type(value) is dict and all(type(key) in (str, int) for key in value):
                return self._node(["dict", self._list([self._sealed(part) for pair in value.items() for part in pair])])
            digest = _digest(kind, data)
        if (id := self._table.shortcuts.get(digest or b"", self._shortcuts.get(digest or b""))) is not None:
            return id
        count = len(self.nodes)
        id = self._shortcut(digest, self._opaque(*self._serde.dumps_typed(value)))
        if len(self.nodes) > count:
            self.messages += _messages_in(value)
        return id

    def _opaque(self, kind: str, data: bytes) -> int:
        return self._node(["opaque", kind, b64encode(data).decode()])

    def _list(self, items: list[int]) -> int:
        """An item's id decides whether a piece ends with it, so the cuts stay where they are when others change."""
        known, is_long = self._table.ids.get, len(items) > _LONGEST_PIECE
        pieces, id, length = [], None, 0
        for item in items:
            key = ("list", id, item)
            id = known(key) or self._node(list(key), key)
            length += 1
            if is_long and (length == _LONGEST_PIECE or (item * item * 40503 % _PRIME < _PRIME // 8 and length > 1)):
                pieces.append(id)
                id, length = None, 0
        if id is not None:
            pieces.append(id)
        return self._node(["join", self._list(pieces)]) if is_long else pieces[0]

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


def _messages_in(value: Any) -> list[BaseMessage]:
    if isinstance(value, BaseMessage):
        return [value]
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return [message for item in items for message in _messages_in(item)]


def _differs(value: Any, default: Any) -> bool:
    return type(value) is not type(default) or value != default


def _repacked(value: Any) -> Any:
    if type(value) is _Ext:
        return ormsgpack.Ext(value.code, value.data)
    if type(value) is dict:
        return {key: _repacked(item) for key, item in value.items()}
    return [_repacked(item) for item in value] if type(value) is list else value
