//! The host's configuration, `setup` and `doctor`.
