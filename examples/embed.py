"""Your agent does the work, and rlmlog keeps the record. Give a store, or it uses agents.db."""

import asyncio
import sys

from rlmlog import Session, Usage, open_store, replay


async def main(location: str) -> None:
    async with open_store(location) as store:
        async with Session.open(store, "review-17", model="openai/gpt-6.2-sol") as session:
            # With keys, running this script again records nothing twice.
            await session.record("root", "user", "Review this service.", key="task")
            turn = await session.record("root", "assistant", "Delegating.", usage=Usage(900, 40), key="plan")
            child = await session.spawn("root", "Review the auth flow", name="auth", caused_by=turn, key="spawn")
            await session.record(child.id, "assistant", "Two findings.", usage=Usage(5000, 700), key="findings")
            await session.finish(child.id, key="child done")
            await session.receive("root", key="result")
            await session.finish("root", "The auth flow has two flaws.", key="done")
        tree = (await replay(store, "review-17")).tree
    print(f"own ${tree.own.cost_usd:.4f}, with children ${tree.total.cost_usd:.4f}")
    print(f"See it with: rlmlog tree review-17 --store {location}")


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "sqlite:agents.db"))
