"""How ranks are laid out on hardware."""
