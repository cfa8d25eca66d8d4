"""Measuring candidates safely: routing, timing, workers, their supervisor, the journal and the tuner itself."""
