"""A transport that test_new_transport.py drops into a copy of the package."""
