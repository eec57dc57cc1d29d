"""Why a figure is only a lower bound. A reason is a code, perhaps with a colon and a name. It holds no free text."""

from typing import NamedTuple

NO_USAGE = "no_usage"
PLACEHOLDER = "placeholder"
PROVISIONAL = "provisional"
CUT_OFF = "cut_off"
IN_FLIGHT = "in_flight"
GATEWAY = "gateway"
UNKNOWN_FIELD = "unknown_field"
NO_PRICE = "no_price"
UNPRICED_TERM = "unpriced_term"
COMPACTION = "compaction"
AGENT = "missing_agent"
UNREADABLE = "unreadable_lines"
UNKNOWN_LINE = "unknown_line"
STATED_TOTAL = "stated_total"
UNFINISHED_IMPORT = "unfinished_import"
UNSETTLED = "unsettled"
FORK = "fork"
LOST_EVENTS = "lost_events"
DAMAGED = "damaged"
UNSTATED = "unstated"
UNREAD_FILE = "unread_file"
IN_USAGE = "in_usage"
"""For a gap that only says where in the source a call's usage falls short. That usage has the reason."""

OF_PRICE = (NO_PRICE, UNPRICED_TERM)
"""With only these, the tokens are exact."""

# What is counted, the reason in a sentence, and in a table's cell.
_WORDS = {
    NO_USAGE: ("call", "{} with no usage on record", "no usage"),
    PLACEHOLDER: ("call", "{} with zeros in place of token counts", "zero counts"),
    PROVISIONAL: ("call", "the final output count of {}", "output counts"),
    CUT_OFF: ("call", "the rest of {} cut off", "cut off"),
    IN_FLIGHT: ("call", "{} in flight, or killed and not yet recovered", "in flight"),
    GATEWAY: ("call", "{} that a gateway failed after passing the request on", "gateway errors"),
    UNKNOWN_FIELD: ("call", "the unrecognised billing field {name} in {}", "unknown fields"),
    NO_PRICE: ("call", "the price of {name} for {}", "prices"),
    UNPRICED_TERM: ("call", "the price of {name} for {}", "prices"),
    COMPACTION: ("compaction", "the usage of {}", "compactions"),
    AGENT: ("agent", "the calls of {} whose transcript was not found", "agents"),
    UNREADABLE: ("place", "unreadable lines in {}", "lines"),
    UNKNOWN_LINE: ("line", "the usage on {} of the unrecognised type {name}", "lines"),
    STATED_TOTAL: ("total", "what the source's own figures have beyond its calls, in {}", "stated totals"),
    UNFINISHED_IMPORT: ("import", "the rest of {} that did not finish: import again", "import unfinished"),
    UNSETTLED: ("import", "all of {} that may repeat calls and did not finish: import again", "import unfinished"),
    FORK: ("fork", "the source of {}", "fork's source"),
    LOST_EVENTS: ("agent", "lost events, which may be those of {}", "lost events"),
    DAMAGED: ("session", "{} that cannot be read", "damaged"),
    UNREAD_FILE: ("file", "{} that could not be imported", "files"),
    UNSTATED: ("place", "what the log marks as missing in {}", "gaps"),
}


class Missing(NamedTuple):
    reason: str
    times: int = 1

    @property
    def code(self) -> str:
        return self.reason.partition(":")[0]

    def __str__(self) -> str:
        # A later release may have reasons of its own.
        noun, sentence, _ = _WORDS.get(self.code, ("place", "{name} in {}", ""))
        name = self.reason.partition(":")[2] or self.reason
        return sentence.format(f"{self.times:,} {noun}{'s' * (self.times != 1)}", name=name)

    @property
    def heading(self) -> str:
        return _WORDS.get(self.code, ("", "", self.code))[2]
