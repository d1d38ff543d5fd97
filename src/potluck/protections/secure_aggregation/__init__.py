"""Secure sums: the protocol, and how a reply becomes the whole numbers that it adds."""

MIN_SITES = 2
"""The fewest inputs of any secure sum: a sum of one hides nothing."""
