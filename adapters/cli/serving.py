"""`serve`."""

import click

from rlmlog.adapters.cli.common import store_command
from rlmlog.adapters.cli.desktop import open_on_desktop
from rlmlog.adapters.cli.terminal import say, show
from rlmlog.adapters.web import app
from rlmlog.core.ports.store import Store


@store_command("serve")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any that is free.")
@click.option("--no-open", is_flag=True, help="Only print the address.")
async def serve(store: Store, port: int, no_open: bool) -> None:
    """Serve a read-only web app for the whole store on this machine, until Ctrl-C.

    It prints an address with a secret in it. Whoever has that, and can reach the port, can read every session.
    """

    def announce(address: str, ticket: str) -> None:
        show(address)
        is_opened = not no_open and open_on_desktop(ticket)
        say("Ctrl-C stops it." if is_opened else "Open that address in a browser. Ctrl-C stops it.")

    await app.serve(store, port, announce)
