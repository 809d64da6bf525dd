"""One module for each command, which holds its loop. Import the module of the command that you need."""
