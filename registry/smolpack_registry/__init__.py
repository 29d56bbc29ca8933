"""OCI stores: registries, layout folders and layout archives. Nothing here knows of VMs."""
