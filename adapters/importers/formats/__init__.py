"""The importers that come with rlmlog."""

from rlmlog.adapters.importers.formats import (
    atif,
    atif_home,
    atif_identity,
    claude_code,
    claude_code_home,
    codex,
    codex_home,
    copilot_cli,
    copilot_cli_home,
    gemini_cli,
    gemini_cli_home,
    nano_rlm,
    opencode,
    opencode_home,
    prime_agent,
    prime_agent_home,
)
from rlmlog.adapters.importers.importer import Importer

_IN_AN_OBJECT = rb"\A[^\[{]{0,9}\{(?s:.*?)"

ATIF = Importer(
    title="ATIF",
    recognise=atif_home.recognise,
    read=atif.read,
    group=atif_home.group,
    surroundings=atif_home.surroundings,
    document_sign=rb'"ATIF-v\d',
    identify=atif_identity.identify,
    checks_itself=True,
)
CLAUDE_CODE = Importer(
    title="Claude Code",
    recognise=claude_code_home.recognise,
    read=claude_code.read,
    group=claude_code_home.group,
    surroundings=claude_code_home.surroundings,
    line_sign=b'"parentUuid"',
    merges_files=True,  # A session that is resumed in another folder gets a second file. Its lines have ids.
    only_appends=True,
    first_call=claude_code_home.first_call,
    checks_itself=True,
)
CODEX = Importer(
    title="Codex",
    recognise=codex_home.recognise,
    read=codex.read,
    group=codex_home.group,
    surroundings=codex_home.surroundings,
    line_sign=b'"session_meta"|"response_item"',
    only_appends=True,
    checks_itself=True,
)
COPILOT_CLI = Importer(
    title="Copilot CLI",
    recognise=copilot_cli_home.recognise,
    read=copilot_cli.read,
    group=copilot_cli_home.group,
    line_sign=rb'"session\.start"|"assistant\.message"',
    first_call=copilot_cli_home.first_call,
    checks_itself=True,
)
GEMINI_CLI = Importer(
    title="Gemini CLI",
    recognise=gemini_cli_home.recognise,
    read=gemini_cli.read,
    group=gemini_cli_home.group,
    surroundings=gemini_cli_home.surroundings,
    line_sign=b'"projectHash"',
    document_sign=_IN_AN_OBJECT + b'"projectHash"',
    merges_files=True,  # Resuming copies a document to JSON Lines. Older versions began a file at each compaction.
    first_call=gemini_cli_home.first_call,
    checks_itself=True,
)
NANO_RLM = Importer(
    title="nano-rlm",
    recognise=nano_rlm.recognise,
    read=nano_rlm.read,
    group=nano_rlm.group,
    surroundings=nano_rlm.surroundings,
    line_sign=b'"turn":',
    document_sign=b'"prompt_preview"',
    checks_itself=True,
)
OPENCODE = Importer(
    title="OpenCode",
    recognise=opencode_home.recognise,
    read=opencode.read,
    group=opencode_home.group,
    surroundings=opencode_home.surroundings,
    document_sign=_IN_AN_OBJECT + rb'"id"\s*:\s*"ses_',
    sessions_in=opencode_home.sessions_in,
    merges_files=True,  # A migration leaves the old layout behind.
    first_call=opencode_home.first_call,
    checks_itself=True,
)
PRIME_AGENT = Importer(
    title="pi, Prime Agent",
    recognise=prime_agent_home.recognise,
    read=prime_agent.read,
    group=prime_agent_home.group,
    surroundings=prime_agent_home.surroundings,
    line_sign=b'"parentId"|"rlmDepth"',
    checks_itself=True,
)
