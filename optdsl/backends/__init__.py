"""Source generators and their launchers. `registry` lists them."""
