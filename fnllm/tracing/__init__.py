"""Records of the scheduler's decisions, in memory and as traces on disk."""
