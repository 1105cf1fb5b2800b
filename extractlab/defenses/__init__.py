"""Defenses that change the served probabilities, the pipeline that applies them, and the deployed bundle."""
