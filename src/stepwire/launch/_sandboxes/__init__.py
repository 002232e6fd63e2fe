"""The sandboxes that `OpenSandbox` creates."""
