"""A request as the exact bytes to send. Old logs are checked against this, so its output must never change."""

from rlmlog.adapters.providers import anthropic, openai
from rlmlog.adapters.providers.endpoints import split_model
from rlmlog.adapters.providers.request_repair import encode, mended
from rlmlog.core.errors import BadSettings, InvalidInput
from rlmlog.core.ports.provider import Request
from rlmlog.core.text import plain

_APIS = {"openai": (openai.body, openai.CALL_ID), "anthropic": (anthropic.body, anthropic.CALL_ID)}


def render(request: Request) -> bytes:
    provider, name = split_model(request.model)
    try:
        plain(request.extra_body)
    except InvalidInput as error:
        raise BadSettings(f"bad extra_body for {request.model}: {error}") from None
    body, valid_id = _APIS[provider]
    return encode(body(name, mended(request, valid_id)))
