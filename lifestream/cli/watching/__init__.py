"""The commands that check new rows and tell of the verdicts."""
