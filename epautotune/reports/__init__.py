"""Results and benchmarks for people to read, in the terminal and as a page. Needs no torch."""
