"""What a model's name and address say of how to call it. Each call records the outcome, so these rules may change."""

import re

from rlmlog.core.settings import Api, ModelSpec, Settings

_OPENAIS_ADDRESS = re.compile(r"https://([\w-]+\.)?api\.openai\.com/")
# From GPT-5.6 on, Chat Completions refuses a tool while the model reasons.
_NEEDS_RESPONSES = re.compile(r"gpt-(5\.([6-9]|\d\d)|[6-9](?!\d))|(gpt-5|o\d).*-(pro|codex)|codex-")
_NEEDS_CHAT = re.compile("search|audio")
_CHAT_ONLY_FIELDS = frozenset(
    {"n", "seed", "stop", "logit_bias", "logprobs", "frequency_penalty", "presence_penalty", "response_format"}
)
_CLAUDES_OUTPUT = (
    (re.compile(r"claude-[a-z]+-([5-9]|4-[6-9])(?!\d)"), 128_000),
    (re.compile(r"claude-[a-z]+-4-5(?!\d)"), 64_000),
    (re.compile(r"claude-3-5"), 8192),
    (re.compile(r"claude-3-[a-z]"), 4096),
)


def api_of(model: str, settings: Settings) -> Api | None:
    """None for a provider that has only one."""
    provider, _, name = model.partition("/")
    if provider != "openai":
        return None
    spec = settings.models.get(model) or ModelSpec()
    if stated := spec.api or settings.api:
        return stated
    is_at_openai = _OPENAIS_ADDRESS.match(settings.addresses.get(model, ""))
    may_move = is_at_openai and not _NEEDS_CHAT.search(name) and _CHAT_ONLY_FIELDS.isdisjoint(spec.extra_body)
    return "responses" if may_move or _NEEDS_RESPONSES.match(name) else "chat"


def output_limit(model: str) -> int | None:
    """The most that it can write, for an API that demands a limit."""
    if not model.startswith("anthropic/"):
        return None
    return next((limit for name, limit in _CLAUDES_OUTPUT if name.search(model.replace(".", "-"))), None)
