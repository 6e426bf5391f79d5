PREFIX = "/api/v1/dashboard"
TAGS = ["dashboard (internal)"]
