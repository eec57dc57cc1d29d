"""`acp`."""

from rlmlog.adapters.cli.common import store_command
from rlmlog.adapters.cli.options import settings_options
from rlmlog.adapters.config.sources import Config
from rlmlog.core.errors import MissingExtra
from rlmlog.core.ports.store import Store


@store_command("acp")
@settings_options
async def acp(store: Store, config: Config) -> None:
    """Serve the Agent Client Protocol on stdin and stdout, until stdin ends. The client chooses each session's cwd."""
    try:
        from rlmlog.adapters.acp.stdio import serve
    except ImportError:
        raise MissingExtra("acp") from None
    await serve(store, config)
