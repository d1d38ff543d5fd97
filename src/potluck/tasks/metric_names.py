"""Kinds of metric, by name. Reports use them without loading PyTorch."""

LOWER_IS_BETTER = frozenset({"loss", "mse", "mae", "perplexity"})
THRESHOLD_METRICS = ("sensitivity", "specificity", "ppv", "npv")
"""The metrics that count decisions at a threshold of probability."""
