"""The ways to do a task: ours, the peers and the bare limit."""
