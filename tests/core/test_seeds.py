import hashlib

from potluck.core.seeds import derive_seed


def test_a_seed_is_the_same_in_every_process_and_version():
    digest = hashlib.blake2b(b'[7, 3, "north", "batches"]', digest_size=8).hexdigest()
    assert derive_seed(7, 3, "north", "batches") == int(digest, 16) // 2


def test_purposes_that_read_alike_get_different_seeds():
    purposes = [(1, 23), (12, 3), ("1", 23), ("ab", "c"), ("a", "bc"), ("a", "bc", ""), ()]
    assert len({derive_seed(0, *purpose) for purpose in purposes}) == len(purposes)
