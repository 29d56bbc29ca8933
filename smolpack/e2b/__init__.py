"""The server of `smolpack api`, which speaks the protocol of the E2B SDKs. See docs/e2b.md."""
