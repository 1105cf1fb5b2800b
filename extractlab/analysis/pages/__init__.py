"""One module for each kind of report.html. Each draws its page from the findings alone."""
