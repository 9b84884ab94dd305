"""`compress`: the job, the allocator, and the search for a speed-up."""
