from decimal import Decimal

import pytest

from rlmlog.core.usage import Usage
from rlmlog.projections.turns import TurnIndex


@pytest.mark.parametrize("count", [0, 1023, 1024, 1025, 2049])
def test_each_row_is_found_on_either_side_of_a_page_boundary(count):
    index = TurnIndex()
    rows = {2 * n: (f"a{n}", n - 1 or None, Usage(n, 2, 3, 4, Decimal("0.1"), n % 2 == 0)) for n in range(1, count + 1)}
    for seq, row in rows.items():
        index.add(seq, *row)
    assert len(index.recent) == count % 1024
    for seq in (*range(4), *range(2044, 2053), *range(4094, 4101)):
        assert index.get(seq) == rows.get(seq)
