"""Attackers that train a student on an oracle's answers."""
