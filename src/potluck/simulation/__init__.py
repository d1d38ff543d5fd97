"""Whole federations on your own machines: sites made from a recipe's sources, and back ends."""
