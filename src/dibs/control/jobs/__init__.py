"""What people do to jobs: submit, approve, edit, hold, cancel, requeue and delete them."""
