"""From rows to verdicts. It sees no model, and imports no torch."""
