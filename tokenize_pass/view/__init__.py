"""The global view: code is traced at the shape of the whole arrays, and runs on each rank's blocks."""
