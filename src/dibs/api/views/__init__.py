"""Jobs, groups, approvals and status as replies show them."""
