"""The one experiment: an attack asks a target for answers, and each copy that it makes is scored."""
