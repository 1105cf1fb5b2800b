"""One file for each defense, with its settings. `registry.py` lists them."""
