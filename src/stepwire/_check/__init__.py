"""The conformance kit behind `stepwire check`. docs/clients.md lists its rules."""
