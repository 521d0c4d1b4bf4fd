"""From a dataset's folder to batches."""
