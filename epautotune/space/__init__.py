"""The candidates for a stated target, and the rules that drop the illegal ones. Needs no torch."""
