"""Measuring models at the sites, and summing the metrics up."""
