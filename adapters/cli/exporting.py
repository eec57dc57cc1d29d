"""`view` and `export`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import click

from rlmlog.adapters.cli.common import interruptible, report_oddities, session_argument, store_command
from rlmlog.adapters.cli.desktop import open_on_desktop
from rlmlog.adapters.cli.terminal import say, show
from rlmlog.adapters.operations import exporting
from rlmlog.adapters.presentation.plain_text import safe
from rlmlog.core.ports.store import Store

_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


@store_command("export")
@session_argument
@click.option(
    "--format", "form", type=click.Choice(get_args(exporting.ExportFormat), case_sensitive=False), required=True
)
@click.option("--output", "-o", type=_FILE, help="Write this file. Default: stdout.")
@click.option("--with-text", is_flag=True, help="For OTLP: add replies, cells and their outputs to the spans.")
async def export(
    store: Store, session: str, form: exporting.ExportFormat, output: Path | None, with_text: bool
) -> None:
    """Verify a session and write it as HTML, CSV, ATIF or OTLP JSON."""
    result = await exporting.render(store, session, form, with_text=with_text, up_to_damage=True)
    report_oddities(result.state)
    if output is not None and str(output) != "-":
        await exporting.save(result.pieces, output)
    else:
        with interruptible():
            _print(result.pieces)
    if result.damage:
        raise result.damage


def _print(pieces: Iterable[bytes]) -> None:
    at_terminal, piece = sys.stdout.isatty(), b""
    for piece in pieces:
        click.echo(safe(piece.decode()) if at_terminal else piece, nl=False)
    if at_terminal and not piece.endswith(b"\n"):
        click.echo()


@store_command("view")
@session_argument
@click.option("--output", "-o", type=_FILE, help="Write this file. Default: rlmlog-SESSION.html.")
@click.option("--no-open", is_flag=True, help="Only write the file.")
async def view(store: Store, session: str, output: Path | None, no_open: bool) -> None:
    """Verify a session, write it as one self-contained web page, print the page's path and open it."""
    page = (output or Path(f"rlmlog-{session}.html")).absolute()
    result = await exporting.export(store, session, "html", output=page, up_to_damage=True)
    report_oddities(result.state)
    show(str(page))
    if not no_open and not open_on_desktop(str(page)):
        say("There is no desktop to open it on: copy the file to a machine with a browser.")
    if result.damage:
        raise result.damage
