"""Stands in for DeepEP's compiled extension, under DeepEP's own Python files.

`v1`, `v21`, `v25` and `hybrid` each export what one release's extension does. The calls take their arguments as in
the C++ and check what its host code checks. Sizes and kernel limits are those of the test double's rules.
"""
