import itertools

import numpy as np

from exporter._support.overlap import Region, find_overlap


def test_overlaps_are_those_that_numpy_finds_by_comparing_every_pair():
    random, memory = np.random.default_rng(0), np.zeros((6, 16), np.uint8)

    def view():
        typed = memory.view(random.choice(["u1", "u2", "u4"]))
        rows, columns = (
            slice(*random.integers(size, size=2), random.choice([-2, 1, 3])) for size in typed.shape
        )
        return typed[rows, columns].T

    found = 0
    for _ in range(1000):
        views = {name: view() for name in "abcdef"}
        pairs = [
            (first, second)
            for first, second in itertools.permutations(views, 2)
            if first in "ace" and np.shares_memory(views[first], views[second])
        ]
        pair = find_overlap({name: Region.of(array) for name, array in views.items()}, set("ace"))
        assert pair in pairs if pairs else pair is None
        found += bool(pairs)
    assert 50 < found < 950


def test_one_shared_element_is_found_among_thousands_of_interleaved_columns():
    matrix = np.zeros((3, 5000), np.float32)
    regions = {str(index): Region.of(column) for index, column in enumerate(matrix.T)}
    written = set(regions)
    assert find_overlap(regions, written) is None
    assert find_overlap(regions | {"cell": Region.of(matrix[2:, 77])}, written) == ("77", "cell")
