import pytest

from rlmlog import open_store, replay
from rlmlog.adapters.cli.trees import walk
from rlmlog.adapters.exporters.viewer.tree_changes import figures, tree_changes
from support.audited import review

pytestmark = pytest.mark.anyio


async def test_the_change_lists_give_the_replayed_tree_at_every_event(tmp_path):
    record = await review(tmp_path, crash=True)
    noted = tree_changes(record.events)

    def at(changes, seq):
        return [change[1:] for change in changes if change[0] <= seq][-1]

    async with open_store(tmp_path) as store:
        for seq in range(1, record.state.seq + 1):
            tree = (await replay(store, "review", at=seq)).tree
            assert {
                agent: [at(changes, seq) for changes in (one.standing, one.context, one.own, one.total)]
                for agent, one in noted.items()
                if one.standing[0][0] <= seq
            } == {
                node.id: [(node.status, node.residency), (node.context_tokens,), figures(node.own), figures(node.total)]
                for _, node in walk(tree)
            }
