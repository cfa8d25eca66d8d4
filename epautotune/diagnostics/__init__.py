"""`bench` and `doctor`: what the winners are worth, and what is wrong with a machine."""
