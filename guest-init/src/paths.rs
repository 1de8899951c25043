//! Names the mount points in guest-init's own root.

/// Where the host's tree is mounted, and stays as the host made it.
pub const HOST_TREE: &str = "/host";
/// Where the container's root is put together.
pub const CONTAINER_ROOT: &str = "/container";
