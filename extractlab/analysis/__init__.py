"""What results say: the comparison of defenses, the advice, and the pages and figures that show them."""
