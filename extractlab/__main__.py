"""`python -m extractlab`."""

from extractlab.cli import main

main()
