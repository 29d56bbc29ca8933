"""What a guest may reach, and the filter that holds it to that."""
