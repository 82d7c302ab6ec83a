"""From a `Call` to the native module: the MPI library, communicators and the custom call."""
