"""One module a command, with `main(arguments) -> exit status`. Its docstring starts with its line in --help."""
