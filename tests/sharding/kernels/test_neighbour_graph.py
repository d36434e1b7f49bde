"""The neighbour graph, compared with a dict of neighbour lists."""

from random import Random

import pytest

from sharding.kernels import neighbour_graph
from tests.support.kernel_inputs import build_codes, build_neighbour_arguments, generate_links


@pytest.mark.parametrize("seed", range(3))
def test_fans_mirror_neighbours_through_replacements_and_resizes(seed):
    random = Random(seed)
    graph = neighbour_graph.create_graph()
    links_by_user = {}
    for user_count in range(8, 40):
        neighbour_graph.resize_graph(graph, user_count)
        users = random.sample(range(user_count), random.randint(0, 6))
        replacements = {user: generate_links(random, user, user_count) for user in users}
        links_by_user |= replacements

        list_count = neighbour_graph.set_neighbours(graph, *build_neighbour_arguments(replacements))

        assert list_count == len(links_by_user)
        for user in range(user_count):
            links = neighbour_graph.get_neighbours(graph, user).tolist()
            assert list(map(tuple, links)) == links_by_user.get(user, [])
            expected_fans = [fan for fan in links_by_user if user in dict(links_by_user[fan])]
            assert sorted(neighbour_graph.get_fans(graph, user)) == sorted(expected_fans)


def test_select_unmaterialized_keeps_order_and_duplicates():
    graph = neighbour_graph.create_graph()
    neighbour_graph.resize_graph(graph, 4)
    neighbour_graph.set_neighbours(graph, *build_neighbour_arguments({0: [], 2: [(1, 1)]}))
    users = build_codes([3, 0, 1, 3, 2])
    assert neighbour_graph.select_unmaterialized(graph, users).tolist() == [3, 1, 3]
