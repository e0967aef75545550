"""What the terminal, notebooks and the report share to show results."""
