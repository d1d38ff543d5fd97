"""A real federation: the coordinator, the site process, and what passes between them."""
