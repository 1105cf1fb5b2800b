"""Ways to copy a classifier through its answers. `interface.py` defines one, `registry.py` lists them."""
