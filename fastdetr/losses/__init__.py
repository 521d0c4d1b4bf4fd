"""The matcher, the criterion, and the losses of masks and anchors."""
