"""Pools of worker processes and of worker threads."""
