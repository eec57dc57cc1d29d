"""A process that imports batches of sessions for `parallel.py`. They come on stdin, and results go to stdout."""

import asyncio
import contextlib
import gc
import os
import pickle
import queue
import threading
from typing import Any

from rlmlog.adapters.importers.parallel import LENGTH_BYTES, Job, import_batch
from rlmlog.adapters.importers.session_import import ImportPlan, SessionImport
from rlmlog.runtime.catalogue.refreshing import index_ahead
from rlmlog.stores import open_store
from rlmlog.stores.threads import owns_the_loop


def _receive(messages: queue.SimpleQueue[Any]) -> None:
    """Ends the process when its parent does: a worker that outlived a killed import would keep sessions locked."""
    try:
        with contextlib.suppress(EOFError), open(0, "rb") as parent:
            while True:
                messages.put(pickle.load(parent))
    finally:
        os._exit(1)


async def _import(location: str, batch: list[Job], plan: ImportPlan, imported: list[str]) -> list[SessionImport]:
    async with open_store(location) as store:
        if not batch:
            await index_ahead(store, imported)
        imported += (source.session for source, _ in batch)
        return await import_batch(store, batch, plan)


def main() -> None:
    gc.disable()
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(messages,), daemon=True).start()
    with open(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # What a plug-in prints must not be taken for a result.
        location, plan = messages.get()
        owns_the_loop.set(True)  # Threads would only contend for the interpreter.
        imported: list[str] = []
        while True:
            result = pickle.dumps(asyncio.run(_import(location, messages.get(), plan, imported)))
            results.write(len(result).to_bytes(LENGTH_BYTES) + result)
            results.flush()
            # Decoded lines hold no cycles, so one collection a batch is enough, and what it leaves is there to stay.
            gc.collect()
            gc.freeze()


if __name__ == "__main__":
    main()
