"""What all ops are built from: registration with torch, validation, samples, and checks against the reference."""
