"""Labels that come apart from their rows: finding those rows, and storing the labels."""
