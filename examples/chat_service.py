"""A chat service on FastAPI, with each user's chats, spend, budget and deletion. Any number of workers can serve it.

STORE=sqlite:chats.db OPENAI_API_KEY=... uvicorn examples.chat_service:app --workers 2

It trusts the header X-User. Put your own login in front of it.
"""

import os
import uuid
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Annotated

import httpx2
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse
from openai import AsyncOpenAI

import rlmlog
from rlmlog import Session, errors

BUDGET = Decimal(os.environ.get("BUDGET_USD", "5"))
STATUSES = {errors.SessionNotFound: 404, errors.LimitReached: 402, errors.SessionLocked: 409, errors.InvalidInput: 400}
DELETED = "deleted-"
User = Annotated[str, Header(alias="X-User")]


@asynccontextmanager
async def lifespan(app):
    async with rlmlog.open_store(os.environ["STORE"]) as app.state.store, httpx2.AsyncClient() as app.state.connections:
        yield


app = FastAPI(lifespan=lifespan)
for error, status in STATUSES.items():
    app.add_exception_handler(error, lambda _, error, status=status: JSONResponse({"detail": str(error)}, status))


async def own_chat(chat: str, user: User):
    state = await rlmlog.replay(app.state.store, chat)
    if state.settings.labels.get("user") != user or chat.startswith(DELETED):
        raise HTTPException(404, "no such chat")
    return chat


Chat = Annotated[str, Depends(own_chat)]


async def spent_by(user):
    """A chat that is being deleted counts once, although its cost has been carried over."""
    rows = {
        row.group["session"]: row.usage for row in (await rlmlog.usage(app.state.store, labels={"user": user})).rows
    }
    return sum((usage for chat, usage in rows.items() if DELETED + chat not in rows), rlmlog.Usage())


@app.post("/chats")
async def create(user: User):
    async with Session.open(app.state.store, uuid.uuid4().hex, labels={"user": user}) as session:
        return {"chat": session.id}


@app.get("/chats")
async def chats(user: User):
    listed = await rlmlog.sessions(app.state.store, labels={"user": user})
    return [{"chat": one.session, "title": one.title} for one in listed if not one.session.startswith(DELETED)]


@app.get("/chats/{chat}")
async def messages(chat: Chat):
    return [{"role": turn.role, "content": turn.text} for turn in await rlmlog.context(app.state.store, chat)]


@app.post("/chats/{chat}")
async def say(chat: Chat, user: User, text: Annotated[str, Body(embed=True)]):
    # The lock makes the turns of one chat follow each other, whichever workers get them.
    async with Session.open(app.state.store, chat, wait=60, create=False) as session:
        if "closed" in session.labels:
            raise HTTPException(404, "no such chat")
        if ((await spent_by(user)).cost_usd or 0) >= BUDGET:
            raise HTTPException(402, f"your budget of ${BUDGET} is spent")
        history = [{"role": turn.role, "content": turn.text} for turn in await session.context("root")]
        client = AsyncOpenAI(http_client=session.http_client(via=app.state.connections))
        reply = await client.chat.completions.create(
            model="gpt-6.2-sol", messages=[*history, {"role": "user", "content": text}]
        )
        return {"reply": reply.choices[0].message.content}


@app.get("/spend")
async def spend(user: User):
    return (await spent_by(user)).as_json()


@app.delete("/chats/{chat}")
async def delete(chat: Chat, user: User):
    """Its cost is carried over first, or deleting would refill a budget."""
    store = app.state.store
    async with Session.open(store, chat, labels={"closed": "yes"}, wait=60, create=False) as session:
        total = (await session.tree()).total
    async with Session.open(store, DELETED + chat, labels={"user": user}, wait=60) as stub:
        await stub.spend("root", total, key="carried over")
    await rlmlog.remove(store, chat, wait=60)
