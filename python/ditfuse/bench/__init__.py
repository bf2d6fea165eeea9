"""The kernel table behind `ditfuse bench`."""
