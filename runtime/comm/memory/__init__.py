"""What a rank may fill of its device and its host, and the buffers that it reuses."""
