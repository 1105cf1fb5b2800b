"""Architectures, training, and loading what users bring."""
