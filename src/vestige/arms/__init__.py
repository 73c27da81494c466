"""What the model still holds when it reads the question."""
