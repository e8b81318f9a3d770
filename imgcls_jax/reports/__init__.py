"""Text, tables, figures and the report page. Names from the data stay text in all of them."""
