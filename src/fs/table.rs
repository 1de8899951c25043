//! The hash map of the server's tables.

/// A request makes dozens of lookups, and the standard hash would take a quarter of its time. No
/// key is the guest's choice: each is a number of ours or of the host's.
pub type Table<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
