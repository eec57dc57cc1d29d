"""A request as the exact bytes to send. Old logs are checked against this, so its output must never change."""

from rlmlog.adapters.providers.request_repair import encode, mended
from rlmlog.adapters.providers.spec import split_model
from rlmlog.core.errors import BadSettings, InvalidInput
from rlmlog.core.ports.provider import Request
from rlmlog.core.text import plain


def render(request: Request) -> bytes:
    provider, name = split_model(request.model, request.api)
    try:
        plain(request.extra_body)
    except InvalidInput as error:
        raise BadSettings(f"bad extra_body for {request.model}: {error}") from None
    return encode(provider.body(name, mended(request, provider.call_id)))
