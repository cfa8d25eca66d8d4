"""`epautotune compare`: launches a job with each combination of values, and times its steps."""
