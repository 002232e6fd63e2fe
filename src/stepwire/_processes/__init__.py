"""Starting, supervising, ending and looking up processes. Nothing here knows of envs or links."""
