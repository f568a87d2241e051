import itertools
import json
import random

import pytest

from pytest_muster.tools.launch import placement
from pytest_muster.tools.launch.topology import read_topology
from support.clusters import cluster, machine


@pytest.fixture
def costs_of(tmp_path):
    def read(document):
        (tmp_path / "cluster.json").write_text(json.dumps(document))
        topology = read_topology(tmp_path / "cluster.json")
        return placement.link_costs(topology, list(topology.gpus))

    return read


def total(flows, costs, placed):
    assert len(set(placed)) == len(flows)
    return sum(
        amount * costs[placed[sender]][placed[receiver]]
        for sender, row in enumerate(flows)
        for receiver, amount in row.items()
    )


def random_problem(seed, ranks, gpus):
    chance = random.Random(seed)
    flows = [
        {b: chance.randint(1, 99) for b in range(ranks) if a != b and chance.random() < 0.4}
        for a in range(ranks)
    ]
    return flows, [[1 / chance.choice([2, 10, 50]) for _ in range(gpus)] for _ in range(gpus)]


def test_costs_follow_the_direct_link_or_else_the_quickest_chain(costs_of):
    links = [(0, 1, 4), (1, 0, 1), (1, 2, 4), (2, 0, 8)]
    costs = costs_of({"machines": [machine("127.0.0.1", 4, links)]})
    assert [row[:3] for row in costs[:3]] == [[0, 0.25, 0.5], [1, 0, 0.25], [0.125, 0.375, 0]]
    assert costs[0][3] > 100


def test_chains_among_many_links(costs_of):
    chance = random.Random(0)
    pairs = [pair for pair in itertools.permutations(range(48), 2) if chance.random() < 0.9]
    links = {pair: chance.randint(1, 100) for pair in pairs}
    listed = [(*pair, bandwidth) for pair, bandwidth in links.items()]
    costs = costs_of({"machines": [machine("127.0.0.1", 48, listed)]})
    best = [[(a != b) / links.get((a, b), 1e-9) for b in range(48)] for a in range(48)]
    for via, a, b in itertools.product(range(48), repeat=3):
        best[a][b] = min(best[a][b], best[a][via] + best[via][b])
    for a, b in set(itertools.permutations(range(48), 2)) - links.keys():
        assert costs[a][b] == pytest.approx(best[a][b])


@pytest.mark.parametrize(("ranks", "gpus"), [(1, 1), (2, 2), (3, 8), (6, 6)])
@pytest.mark.parametrize("seed", range(3))
def test_small_problems_are_solved_exactly(seed, ranks, gpus):
    flows, costs = random_problem(seed, ranks, gpus)
    least = min(total(flows, costs, each) for each in itertools.permutations(range(gpus), ranks))
    assert total(flows, costs, placement.place(flows, costs)) == pytest.approx(least)


@pytest.mark.parametrize("seed", range(3))
def test_larger_problems_end_where_no_swap_helps(seed):
    flows, costs = random_problem(seed, 10, 12)
    placed = placement.place(flows, costs)
    found = total(flows, costs, placed)
    assert found < total(flows, costs, range(10))
    for a, b in itertools.combinations(range(12), 2):
        swapped = [{a: b, b: a}.get(gpu, gpu) for gpu in placed]
        assert total(flows, costs, swapped) >= found - 1e-6


def test_ranks_stay_in_order_when_nothing_is_gained(costs_of):
    assert placement.place(placement.ring(12), costs_of(cluster(3, 4))) == list(range(12))


@pytest.mark.slow
def test_512_ranks_keep_their_heavy_groups_on_one_machine(costs_of):
    shuffled = random.Random(0).sample(range(512), 512)
    groups = [shuffled[at : at + 8] for at in range(0, 512, 8)]
    flows = placement.ring(512)
    for group in groups:
        for a, b in itertools.permutations(group, 2):
            flows[a][b] = 100
    placed = placement.place(flows, costs_of(cluster(64, 8)))
    assert all(len({placed[rank] // 8 for rank in group}) == 1 for group in groups)
