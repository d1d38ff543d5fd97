"""The API. Each route says who may call it."""
