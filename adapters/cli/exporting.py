"""`view` and `export`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click

from rlmlog.adapters.cli.common import interruptible, report_oddities, session_argument, store_command
from rlmlog.adapters.cli.terminal import say, show
from rlmlog.adapters.exporters.event_table import export_csv
from rlmlog.adapters.exporters.output_file import write_whole
from rlmlog.adapters.exporters.spans import export_otlp
from rlmlog.adapters.exporters.trajectory import export_atif
from rlmlog.adapters.exporters.viewer.page import export_html
from rlmlog.core.errors import InvalidInput
from rlmlog.core.ports.store import Store
from rlmlog.projections.timeline import read_timeline

_FORMATS = {"html": export_html, "csv": export_csv, "atif": export_atif, "otlp": export_otlp}
_FILE = click.Path(dir_okay=False, readable=False, path_type=Path)


@store_command("export")
@session_argument
@click.option("--format", "form", type=click.Choice(list(_FORMATS), case_sensitive=False), required=True)
@click.option("--output", "-o", type=_FILE, help="Write this file. Default: stdout.")
@click.option("--with-text", is_flag=True, help="For OTLP: add replies, cells and their outputs to the spans.")
async def export(store: Store, session: str, form: str, output: Path | None, with_text: bool) -> None:
    """Verify a session and write it as HTML, CSV, ATIF or OTLP JSON."""
    if with_text and form != "otlp":
        raise InvalidInput("--with-text is for --format otlp: the other formats always hold the text")
    timeline = await read_timeline(store, session)
    # Only the page can say that it holds a part of the log.
    if timeline.damage and form != "html":
        raise timeline.damage
    report_oddities(timeline.state)
    with interruptible():
        content = export_otlp(timeline, with_text=True) if with_text else _FORMATS[form](timeline)
        if output and str(output) != "-":
            write_whole(output, content)
        elif sys.stdout.isatty():
            show(content.decode().removesuffix("\n"))
        else:
            click.echo(content, nl=False)
    if timeline.damage:
        raise timeline.damage


@store_command("view")
@session_argument
@click.option("--output", "-o", type=_FILE, help="Write this file. Default: rlmlog-SESSION.html.")
@click.option("--no-open", is_flag=True, help="Only write the file.")
async def view(store: Store, session: str, output: Path | None, no_open: bool) -> None:
    """Verify a session, write it as one self-contained web page, print the page's path and open it."""
    timeline = await read_timeline(store, session)
    report_oddities(timeline.state)
    page = (output or Path(f"rlmlog-{session}.html")).absolute()
    with interruptible():
        write_whole(page, export_html(timeline))
    show(str(page))
    if not no_open and not _open_on_desktop(page):
        say("There is no desktop to open it on: copy the file to a machine with a browser.")
    if timeline.damage:
        raise timeline.damage


def _open_on_desktop(page: Path) -> bool:
    """Not `webbrowser`, which falls back to a text browser and waits for it."""
    on_mac = sys.platform == "darwin"
    opener = shutil.which("open" if on_mac else "xdg-open")
    if not opener or not (on_mac or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        return False
    nowhere = subprocess.DEVNULL
    subprocess.Popen([opener, page], stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    return True
