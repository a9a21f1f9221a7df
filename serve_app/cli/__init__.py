"""The `outrider` command. Heavy imports wait until a command needs them, so that help and errors come at once."""
