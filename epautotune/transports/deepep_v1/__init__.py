"""DeepEP V1's `Buffer`, on one node or across nodes."""
