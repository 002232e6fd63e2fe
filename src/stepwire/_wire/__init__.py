"""What both sides know of the native protocol: messages, frames, spaces and values. No I/O."""
