"""What results say: the comparison of defenses, the verdict, and the pages and figures that show them."""
