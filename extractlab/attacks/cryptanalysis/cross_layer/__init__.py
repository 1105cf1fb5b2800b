"""Recovering what neurons that never switch pass on, and weights that no dual point shows."""
