"""From an expression's text to its graph. The text is parsed as Python, and never executed."""
