"""Order between calls, and the end of a job."""
