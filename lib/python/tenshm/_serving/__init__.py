"""Servers, their clients, and the handle to a shared model."""
