"""Jobs, groups and status as replies show them."""
