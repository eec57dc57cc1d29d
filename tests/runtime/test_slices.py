import random

import pytest

from rlmlog.runtime.agents.slices import SliceFinder, restored


@pytest.mark.parametrize("seed", range(40))
def test_a_prompt_comes_back_whole_and_its_slices_are_not_stored(seed):
    dice = random.Random(seed)
    context = "".join(dice.choices(dice.choice(["ab", "abcdé✓ \n", "0123456789,\n"]), k=30_000))
    finder = SliceFinder(4, context)
    for _ in range(30):
        starts = [dice.randrange(25_000) for _ in range(dice.randint(1, 2))]
        chunks = [context[start : start + dice.randint(1500, 5000)] for start in starts]
        prompt = (
            dice.choice(["", "Classify:\n", "a"]) + "\nand\n".join(chunks) + dice.choice(["", "\nReply briefly.", "b"])
        )
        left, slices = finder.cut(prompt, 0)
        assert restored(left, 0, slices, lambda one: context[one.start : one.end]) == prompt
        assert len(left) < 400


def test_a_word_beside_a_slice_stays_whole_so_that_it_can_be_erased():
    context = "c " + " ".join(map(str, range(500)))
    assert SliceFinder(4, context).cut("the key is sk-abc" + context[1:], 0)[0] == "the key is sk-abc "
