"""The API's one import of `remote`, which is built on the API and so is a layer above it."""

from smolpack.remote import addresses as addresses
