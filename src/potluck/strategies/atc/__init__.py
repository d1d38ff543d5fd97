"""Assign-Then-Contrast: sites with different tasks learn together."""
