"""The conformance kit behind `stepwire check`. docs/envs/clients.md lists its rules."""
