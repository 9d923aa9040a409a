"""Tables, sentences and plots for the command line, with one module per command."""
