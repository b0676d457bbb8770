"""The small ops around a padded decoder: its inputs, masks and shared prompts."""
