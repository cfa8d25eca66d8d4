"""The ways of moving tokens, one folder each, and what they share. The only code that imports DeepEP."""
