"""Reads labels and scores from the named outputs of an answer, whichever protocol brought them."""
