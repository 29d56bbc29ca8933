"""From an image, a kit and a Smolfile to a bundle."""
