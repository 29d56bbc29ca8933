"""Finds, keeps and makes signatures, and guards each boot. `smolpack.trust` has the rules."""
