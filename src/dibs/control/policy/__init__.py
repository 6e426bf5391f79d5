"""What may refuse, delay or hide a job: budgets, approval rules, settings and visibility."""
