"""Writing a bundle as a container image, or as a pack of smolvm's."""
