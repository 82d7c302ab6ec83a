"""Order between compiled calls, the choice of a device, and the end of the process."""
