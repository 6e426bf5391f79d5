"""`dibs doctor`'s checks. Each only looks, and says how to mend what it finds."""
