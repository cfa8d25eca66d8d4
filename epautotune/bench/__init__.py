"""`bench`: what the winners are worth."""
