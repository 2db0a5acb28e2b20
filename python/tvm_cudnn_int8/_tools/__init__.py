"""What the commands do besides compiling and quantizing."""
