"""Datasets and weights, and the arrays that go into them."""
