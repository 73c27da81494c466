"""Turns a study into rows, on a local model or on Ray workers, and sees a run through."""
