"""The ways to ask a model about rows, one file each. `registry.py` chooses among them."""
