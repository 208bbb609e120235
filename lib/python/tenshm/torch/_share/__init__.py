"""share(): serving a module to other processes."""
