"""One module or folder for each command. It lists the trials, runs them, and picks the page."""
