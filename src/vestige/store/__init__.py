"""What a run stores, as frozen types of their own, and keeping it safe on disk."""
