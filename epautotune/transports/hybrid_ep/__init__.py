"""The `HybridEPBuffer` of DeepEP's hybrid-ep branch."""
