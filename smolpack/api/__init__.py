"""The public API. `smolpack` gives each name from here when it is first used."""
