"""Result files and what is made from them. Needs no torch."""
