"""Putting signatures, signs and spans together into layers, from the first to the output layer."""
