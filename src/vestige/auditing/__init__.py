"""Runs an audit: items in, rows and a report out."""
