"""From a Smolfile's TOML to a frozen, validated value."""
