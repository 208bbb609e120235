"""graphed(): replaying a training step as a CUDA graph."""
