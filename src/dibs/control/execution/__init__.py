"""Starting and ending attempts."""
