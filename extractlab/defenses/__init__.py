"""Defenses that change the served probabilities."""
