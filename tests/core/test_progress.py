import pytest
from pydantic import ValidationError

from potluck.core.progress import PeerProgress, global_progress

NOW = 1000.0


def record(peer="a", age=0, **changes):
    fields = {"epoch": 3, "inner_step": 5, "samples": 100, "samples_per_second": 10.0}
    fields |= {"peer": peer, "loss": 1.0, "time": NOW - age, "client_mode": True}
    return PeerProgress(**fields | changes)


def test_each_live_peer_in_the_current_epoch_counts_once():
    records = [
        record("a", 2, samples=300),
        record("a", 9),
        record("b", 1, samples_per_second=30.0),
        record("behind", epoch=2),
        record("gone", 61, epoch=9),
    ]
    found = global_progress(records, NOW, target=850)
    assert (found.epoch, found.peers, found.samples, found.samples_per_second) == (3, 2, 400, 40)
    assert found.seconds_left == (850 - 320 - 130) / 40


def test_the_first_of_the_ends_sets_the_time_left():
    records = [record("a"), record("b", samples_per_second=2.0)]
    assert global_progress(records, NOW, quota=120).seconds_left == 10
    assert global_progress(records, NOW, quota=120, target=260).seconds_left == 5
    assert global_progress(records, NOW, target=260, deadline=NOW + 1).seconds_left == 1
    assert global_progress(records, NOW, target=1).seconds_left == 0


def test_what_cannot_be_known_is_not_zero():
    assert global_progress([], NOW) is global_progress([record(age=61)], NOW) is None
    assert global_progress([], NOW, epoch=4, target=10).seconds_left is None
    assert global_progress([record(samples_per_second=0.0)], NOW, target=101).seconds_left is None


def test_a_peer_in_client_mode_cannot_lead_the_others_into_an_epoch():
    assert global_progress([record(epoch=9), record("b", client_mode=False)], NOW).epoch == 3


@pytest.mark.parametrize(
    "wrong",
    [{"epoch": "3"}, {"samples": -1}, {"inner_step": 2.0}, {"loss": 1e999}, {"client_mode": 1}],
)
def test_a_record_converts_nothing(wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        record(**wrong)
