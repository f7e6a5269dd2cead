"""The HTML and Markdown report, and the comparison of experiments."""
