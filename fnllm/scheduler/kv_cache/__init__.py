"""What the scheduler does with pages: matching, allocating, caching and moving them."""
