"""The kinds of model that a user can bring: the interface, the registry, and one file for each format."""
