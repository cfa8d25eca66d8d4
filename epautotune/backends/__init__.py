"""One protocol over DeepEP V1, DeepEP V2 and plain all-to-all. The only code that imports deep_ep."""
