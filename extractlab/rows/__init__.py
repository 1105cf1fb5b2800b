"""The kinds of row that a model can take: numbers, tables and pictures."""
