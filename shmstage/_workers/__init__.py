"""Starting, watching and replacing worker processes. Nothing here knows what they work on."""
