"""Decides which ops the engine takes, and groups them into regions."""
