"""Converting, fusing and describing models."""
