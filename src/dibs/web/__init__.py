"""The dashboard: static files, which hold no data and so are anyone's, in front of the API."""
