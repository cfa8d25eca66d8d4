"""The settings in force in a running job: finding its steps, guarding them, and switching all ranks together."""
