"""Commands about users, tokens, approvals, budgets and usage."""
