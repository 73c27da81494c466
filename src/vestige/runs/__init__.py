"""The run folder: its records, and keeping them safe on disk. No torch here."""
