"""Ways to ask a redacted state about its secret. Each yields rows."""
