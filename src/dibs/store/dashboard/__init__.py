"""The questions that only the dashboard asks. Each adds up or sifts in the database."""
