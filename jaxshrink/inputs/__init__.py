"""The door: input of every kind becomes one checked problem here, once. Start at `call.posed`."""
