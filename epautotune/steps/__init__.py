"""The finalists in the job's own steps: finding the steps, timing them, and switching all ranks together."""
