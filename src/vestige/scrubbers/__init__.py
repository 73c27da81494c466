"""Audits a function that removes secrets from the text of messages: as an arm, and on every chat of a file."""
