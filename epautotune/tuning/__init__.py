"""What the lead decides: who tunes, the phases, blame, the journal and the result."""
