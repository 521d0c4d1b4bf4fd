"""fastdetr's detectors around transformers' networks, which `patch` speeds up."""
