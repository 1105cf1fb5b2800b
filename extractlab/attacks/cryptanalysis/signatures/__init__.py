"""Recovering each neuron's row, up to sign, from the dual points that it made."""
