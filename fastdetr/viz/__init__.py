"""Pictures of detections, attention and training."""
