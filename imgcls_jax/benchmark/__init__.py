"""The throughput benchmark. Each contender trains on the same images, in a process of its own."""
