"""Relays: one agent hands its cache to another in place of text. All that an audit needs beyond a redaction's."""
