"""Back ends on this machine: one process, or several workers."""
