"""Recorded timings: sweep CSVs and the logs of DeepEP's own tests. Needs no torch."""
