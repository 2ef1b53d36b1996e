"""The cost model: operation counts, peak memory and device throughput."""
