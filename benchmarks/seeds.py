"""Summarise the scores that methods got with the same few seeds."""

from statistics import fmean

from scipy import stats


def format_gain(scores, baseline):
    """Return the mean of the paired differences, with its 95% t interval over the seeds."""
    gains = [score - base for score, base in zip(scores, baseline, strict=True)]
    if len(set(gains)) == 1:
        return f"{gains[0]:+.1f}"
    low, high = stats.ttest_rel(scores, baseline).confidence_interval()
    return f"{fmean(gains):+.1f} ({low:+.1f} to {high:+.1f})"
