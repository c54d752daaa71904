"""What a device decides. Nothing here has I/O, a clock or Trio."""
