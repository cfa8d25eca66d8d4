"""The `torch` back end: plain all-to-all."""
