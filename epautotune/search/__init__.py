"""Strategies that ask for timings and return a pick. No torch and no I/O, so they run on replays too."""
