"""Labelled data: loading, checking and splitting."""
