"""The HTML that carries the scripts and styles. The exported file and the web app's pages are all made here."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable
from string import Template

from rlmlog.adapters.exporters.json_text import as_json

ASSETS = files("rlmlog.adapters.exporters.viewer") / "assets"
COMMON_SCRIPTS = (ASSETS / "dom.js", ASSETS / "amounts.js")
_SESSION_SCRIPTS = ("model", "tree", "timeline", "entries", "transcript", "search", "findings", "request", "session")


def html(frame: Traversable, styles: Sequence[Traversable], scripts: Sequence[Traversable], *, served: bool) -> bytes:
    """Its policy lets it run only these, and reach nothing but its own server, if it has one."""
    style, script = (
        "\n".join(one.read_text("utf-8") for one in group) for group in ((ASSETS / "base.css", *styles), scripts)
    )
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'" + "; connect-src 'self'" * served
    )
    return Template(frame.read_text("utf-8")).substitute(policy=policy, style=style, script=script, data="\0").encode()


def session_page(source: Sequence[Traversable], data: object = None) -> bytes:
    """`source` are the scripts that answer the page's questions, from `data` or else from a server."""
    scripts = [*COMMON_SCRIPTS, *source, *(ASSETS / f"{name}.js" for name in _SESSION_SCRIPTS)]
    page = html(ASSETS / "session.html", [ASSETS / "session.css"], scripts, served=data is None)
    # With no "<" in it, the data cannot end its element.
    return page.replace(b"\0", as_json(data).replace(b"<", rb"\u003c"))


def _allowed(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
