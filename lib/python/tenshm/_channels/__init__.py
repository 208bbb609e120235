"""Rings, queues, dicts and the Manager, and how objects travel through them."""
