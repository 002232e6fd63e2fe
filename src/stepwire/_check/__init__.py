"""The conformance kit behind `stepwire check`. docs/envs/check.md lists its rules."""
