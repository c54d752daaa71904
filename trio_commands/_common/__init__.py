"""Small parts that every layer shares. Nothing here knows what a processor is."""
