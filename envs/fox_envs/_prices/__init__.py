"""From a price file or a DataFrame to clean bars.

`load` is the entry. `formats` turns a source into a table, and `interpret` holds the steps from it.
"""
