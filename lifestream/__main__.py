"""`python -m lifestream`."""

from lifestream.cli import main

main()
