"""The cost model, and the configs that it ranks. Needs neither a card nor Mosaic."""
