"""A long fit's batches are made on demand, and are those of the plain series."""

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
