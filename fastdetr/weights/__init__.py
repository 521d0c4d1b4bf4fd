"""Models from weight files, and weight files from models."""
