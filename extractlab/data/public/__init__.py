"""Public data sets: the catalog of their names, and a reader for each one's files."""
