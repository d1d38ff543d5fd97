"""A long fit's batches are made on demand, and are those of the plain series."""

import hashlib

import numpy as np
import pytest

from potluck.training import batches
from potluck.training.batches import BatchOrder, ShardOrder


@pytest.mark.parametrize(
    "order",
    [BatchOrder(10, 3, False, 1), BatchOrder(50, 3, True, 2), ShardOrder(20, 3, False, 3, 5, 1, 2)],
)
def test_a_sequence_holds_the_batches_of_the_series(order, monkeypatch):
    monkeypatch.setattr(batches, "BATCHES_PER_CHUNK", 7)
    expected = [batch.tolist() for batch in order.batches(5, 60)]
    sequence = order.sequence(5, 60)
    assert [batch.tolist() for batch in sequence] == expected
    assert [batch.tolist() for batch in sequence[13:][20:100]] == expected[33:]
    far = next(order.batches(10**12 - 1, 1))
    assert order.sequence(0, 10**12)[-1].tolist() == far.tolist()


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("rows", [2, 9, 11])
def test_a_seed_gives_the_batches_that_stored_runs_and_released_sites_use(rows, drop_last):
    series = []
    for number in range(12):
        digest = hashlib.blake2b(f"[7, {number}]".encode(), digest_size=8).digest()
        shuffled = np.random.default_rng(int.from_bytes(digest) >> 1).permutation(rows).tolist()
        cut = [shuffled[first : first + 3] for first in range(0, rows, 3)]
        series += cut[: max(1, rows // 3)] if drop_last else cut
    order = BatchOrder(rows, 3, drop_last, 7)
    for start, count in [(0, 12), (2, 1), (5, 6)]:
        assert [batch.tolist() for batch in order.batches(start, count)] == series[start:][:count]
