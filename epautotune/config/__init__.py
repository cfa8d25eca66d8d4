"""The training TOML: its schema, how it is read, and the workload it describes."""
