"""Scores for detections: box and mask AP, panoptic quality, and structural AP for lines."""
