"""One file for each command. Each imports its workflow when it runs, so that --help answers at once."""
