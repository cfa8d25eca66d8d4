"""One trial on one rank: its routing, payload, clock and checks."""
