import random

import pytest

from pytest_muster.tools.why.search import shrink


@pytest.mark.parametrize("seed", range(30))
def test_exactly_the_needed_members_are_kept(seed):
    chance = random.Random(seed)
    members = range(chance.randint(1, 200))
    needed = set(chance.sample(members, min(len(members), chance.randint(1, 3))))
    assert shrink(members, needed.issubset) == sorted(needed)


@pytest.mark.parametrize("polluter", [0, 499, 998])
def test_one_polluter_costs_about_two_runs_of_the_suite(polluter):
    tried = []
    assert shrink(range(999), lambda part: tried.append(len(part)) or polluter in part) == [
        polluter
    ]
    assert len(tried) <= 20
    assert sum(tried) <= 2010


def test_a_member_that_cleans_up_does_not_mislead_it():
    def fails(part):
        return [each for each in part if each in "PC"][-1:] == ["P"]

    assert shrink("aPbCcdePf", fails) == ["P"]
