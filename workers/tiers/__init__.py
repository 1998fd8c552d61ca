"""The tiers beneath the ranks' own cache: host memory, disk and other nodes. They hold opaque bytes under keys."""
