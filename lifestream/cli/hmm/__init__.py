"""The commands for hidden states."""
