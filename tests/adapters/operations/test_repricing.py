from decimal import Decimal

import pytest

import rlmlog
from rlmlog import Session, Usage
from support.commands import rlmlog as command
from support.commands import rlmlog_json
from support.transcripts import Claude, write

pytestmark = pytest.mark.anyio
PRICES = '[models."anthropic/claude-sonnet-4-6"]\ninput_price = 1\noutput_price = 2\n'


def cost(store):
    return Decimal(rlmlog_json("usage", "--store", store)["total"]["cost_usd"])


@pytest.mark.parametrize("at_first", [True, False])
def test_an_import_keeps_the_users_prices_as_it_grows(tmp_path, at_first):
    (prices := tmp_path / "prices.toml").write_text(PRICES)
    store, lines = tmp_path / "store", [Claude().reply(n, tokens=10**5, out=0) for n in (1, 2)]
    command("import", write(tmp_path / "s.jsonl", lines[0]), "--store", store, *("--prices", prices) * at_first)
    command("import", tmp_path / "s.jsonl", "--store", store, "--prices", prices)
    assert cost(store) == Decimal("0.1")
    command("import", write(tmp_path / "s.jsonl", *lines), "--store", store)
    assert "No cost changes" in command("reprice", "--store", store).stdout
    assert cost(store) == Decimal("0.2")


async def test_only_worked_out_costs_change_and_a_fork_is_left_its_own(tmp_path):
    async with rlmlog.open_store(tmp_path / "store") as store:
        async with Session.open(store, "s") as session:
            await session.record("root", "assistant", "a", usage=Usage(10**6), model="local/m")
            await session.record("root", "assistant", "b", usage=Usage(10**6, cost_usd=Decimal(7)), model="local/m")
            await session.record("root", "assistant", "c", usage=Usage(10**6, complete=False), model="local/m")
            await session.record("root", "assistant", "d", usage=Usage(10**5), model="openai/gpt-5")
        await rlmlog.fork(store, "s", "branch")
        prices = {"local/m": {"input_price": 2, "output_price": 2}, "local/typo": {"input_price": 1}}
        for dry_run, calls, dollars in ((True, 2, "7.125"), (False, 2, "11.125"), (False, 0, "11.125")):
            report = await rlmlog.reprice(store, prices, dry_run=dry_run)
            assert ([one.calls for one in report.sessions], report.unused) == ([0, calls], ["local/typo"])
            assert (await rlmlog.usage(store)).total.cost_usd == Decimal(dollars)
        assert (await rlmlog.verify(store, "s")).state.total.missing == (("unstated", 1),)
        await rlmlog.reprice(store)
        assert (await rlmlog.usage(store)).total.cost_usd == Decimal("11.125")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "has no prices"), ("[models", "not valid TOML"), (PRICES.replace("= 1", "= -1"), "input_price")],
)
def test_a_bad_file_changes_nothing(tmp_path, text, cause):
    (prices := tmp_path / "prices.toml").write_text(text)
    source = write(tmp_path / "s.jsonl", Claude().reply(1))
    assert cause in command("import", source, "--store", tmp_path / "store", "--prices", prices, status=2).stderr
    assert rlmlog_json("ls", "--store", tmp_path / "store") == []
