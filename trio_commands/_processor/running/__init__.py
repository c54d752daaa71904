"""Commands, and the tasks that run them as the rules say."""
