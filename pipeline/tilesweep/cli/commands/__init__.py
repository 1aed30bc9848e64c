"""One module a command, with `main(arguments) -> exit status`. Its docstring opens with its line of help."""
