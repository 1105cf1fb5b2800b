"""Attacks that train a student on an oracle's answers, one in each file. `student.py` is their base."""
