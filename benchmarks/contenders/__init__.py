"""The ways to do a job: ours, the peers and the bare limit."""
