"""The checks that need no skill from the model: twins over many shapes, and a comparison with a fresh prefill."""
