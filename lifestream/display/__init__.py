"""What notebooks and the report share to show results as HTML. It knows no result's type."""
