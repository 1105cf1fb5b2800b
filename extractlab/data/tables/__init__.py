"""Turns a table as a reader found it into rows, with each column as the model wants it."""
