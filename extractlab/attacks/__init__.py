"""Attacks: each asks an oracle for answers, and makes copies of the model behind it."""
