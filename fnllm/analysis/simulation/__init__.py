"""The scheduler on a workload, with a cost model in place of the network."""
