"""Starting and joining ranks, where they are, and how they talk without a GPU."""
