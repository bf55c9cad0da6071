"""What each parameter is: its batch axes, role, layer and groups."""
