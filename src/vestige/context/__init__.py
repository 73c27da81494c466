"""`vestige.Context`: a model's context from which any span can be erased exactly."""
