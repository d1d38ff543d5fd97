"""How replies are combined."""
