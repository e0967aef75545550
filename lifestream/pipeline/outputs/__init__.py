"""Users' files, streamed through a model into new files."""
