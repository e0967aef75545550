"""From rows to each state's summary, and what is kept out of it."""
