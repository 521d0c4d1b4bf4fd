"""Adapters from other people's box criteria to the loss core. They translate names and shapes, and hold no formula."""
