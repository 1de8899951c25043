//! What confines our host processes.
