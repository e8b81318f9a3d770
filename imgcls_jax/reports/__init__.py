"""Text, tables, figures and the report page. Names from the user's data stay text in all of them."""
