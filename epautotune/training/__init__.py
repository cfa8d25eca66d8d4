"""A small trainer that proves and times settings end to end. Not part of the stable Python API."""
