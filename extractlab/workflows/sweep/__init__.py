"""`extractlab sweep`: the trials that a sweep file lists, of either kind."""
