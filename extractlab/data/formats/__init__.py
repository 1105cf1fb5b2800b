"""Readers of a user's data, one for each format. Each returns `Contents`, which `assembly` checks."""
