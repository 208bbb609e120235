"""Real architectures, with random weights, behind tenshm.torch and behind other servers."""
