"""Getting the winners into other frameworks, with no change to their code."""
