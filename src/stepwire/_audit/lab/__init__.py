"""What an audit does in the processes where the env runs."""
