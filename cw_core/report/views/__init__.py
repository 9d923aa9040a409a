"""The summary, figures and table of each page, built from finished results."""
