"""Users' files, as items."""
