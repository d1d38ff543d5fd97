"""The words that every other room uses: weights, messages, steps, settings and errors."""
