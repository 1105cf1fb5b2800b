"""Scoring against the truth, the verdict, figures and the report."""
