"""From the states' summaries to a LIFE model."""
