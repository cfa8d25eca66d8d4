"""Stands in for DeepEP's compiled extension, under DeepEP's own Python files.

`v1`, `v21` and `v25` each export what one release's extension does. The calls take their arguments in the order of
the C++ and check what its host code checks. Sizes and kernel limits are those of the test double's rules.
"""
