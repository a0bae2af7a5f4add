"""The stateful shell around the pure core."""
