"""The tasks that connect, read, write and wait for a device."""
