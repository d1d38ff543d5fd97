"""Secure aggregation in a run: its half at the sites, and its half at the coordinator."""
