"""Networks and victims in files that need no pickle to read."""
