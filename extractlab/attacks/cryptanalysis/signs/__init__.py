"""Recovering which side of each neuron is on, from the boundary's normals."""
