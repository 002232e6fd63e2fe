"""`stepwire audit`: runs an env in many ways that should not matter, and says which of them do."""
