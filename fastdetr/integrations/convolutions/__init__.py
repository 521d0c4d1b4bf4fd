"""Folds and fuses convolution + norm + activation in any network, while the network's own code keeps running."""
