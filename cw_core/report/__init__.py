"""Format the results of experiments as text, Plotly figures, tables and files."""
