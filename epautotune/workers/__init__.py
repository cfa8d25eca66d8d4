"""The processes that run trials, and the pool through which the lead asks them."""
