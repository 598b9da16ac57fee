"""From a price file or a DataFrame to clean bars. `load` holds the steps in order."""
