"""What is planted and asked: items, their generators, filler, and their tokens."""
