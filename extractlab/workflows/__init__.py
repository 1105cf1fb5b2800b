"""The commands' work: each joins the parts from input files to results."""
