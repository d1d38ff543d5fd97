"""The models that a recipe can name: built-in networks, a user's own, and Hugging Face models."""

TREES = "trees"
"""The `model.name` of boosted trees."""
