"""Recovers a tree ensemble from its scores, as a sparse sum of rules."""
