"""`doctor`: what is wrong with a machine."""
