"""Moving each state onto the pool, to remove a batch effect."""
