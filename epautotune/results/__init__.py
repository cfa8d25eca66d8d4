"""Result files, the cache and export. Needs no torch."""
