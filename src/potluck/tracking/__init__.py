"""Show a run to people."""
