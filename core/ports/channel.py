"""The port by which commands reach the process that holds a session.

A post is only a request. It need not be durable, and may be lost at any time: its sender posts it again until the log
shows it. So the log alone says what has happened.
"""


class Channel:
    """This one reaches only a host that uses the same store object. Failures are raised as `StoreError`.

    A channel between processes must lie within its store's `footprint`, and take posts only from those who may write
    to the store.
    """

    def __init__(self) -> None:
        self._posts: dict[tuple[str, str], bytes] = {}

    async def post(self, session: str, name: str, data: bytes) -> None:
        """Readers see all of it or none. `name` is 32 hexadecimal digits."""
        self._posts[session, name] = data

    async def posts(self, session: str) -> dict[str, bytes]:
        return {name: data for (owner, name), data in self._posts.items() if owner == session}

    async def has(self, session: str, name: str) -> bool:
        return name in await self.posts(session)

    async def drop(self, session: str, name: str) -> None:
        """Dropping what is not there is harmless."""
        self._posts.pop((session, name), None)

    async def erase(self, session: str) -> None:
        """Drop all of the session's posts, and leave no trace of their bytes."""
        for name in await self.posts(session):
            await self.drop(session, name)

    async def wait(self, session: str) -> bool:
        """Wait until there may be a post. A channel that cannot wait returns False, and is polled."""
        return False
