"""How each weight format is read, kept on the device and multiplied."""
