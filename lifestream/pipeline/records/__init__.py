"""What the store's tables mean, and what follows from them without reading any rows."""
