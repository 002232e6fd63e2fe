"""Messages, arrays and spaces: the native and PlugRL dialects. No I/O."""
