"""The measurements behind `ditfuse bench` and `ditfuse tune`."""
