//! Applies the server's [`SocketOptions`](crate::fs::SocketOptions) to nodes.

use agentvm_protocol::sockets::{Kind, Peer};
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::Tree;
use crate::fs::name::Name;
use crate::fs::nodes::NodeId;
use crate::fs::wire::{InHeader, MknodIn};

impl Tree<'_> {
    /// If this `mknod` is the guest's `bind`, returns what has the relay make the file with some mode,
    /// and says whether it has. Our kernel gives the socket's type as the device.
    pub fn socket_binder(
        &self,
        caller: &InHeader,
        node: &MknodIn,
        name: &Name,
    ) -> Option<impl Fn(u32) -> bool + use<>> {
        // The relay's wait for a remote mount would hold up binds elsewhere.
        let is_bind = FileType::from_raw_mode(node.mode) == FileType::Socket
            && self.remote_mount(caller.node).is_none();
        let kind = Kind::from_raw(node.rdev).filter(|_| is_bind)?;
        let path = self.path_in_view(caller.node).ok()?.join(name.as_bytes()).ok()?;
        let (config, owner) = (self.config.clone(), Peer { uid: caller.uid, gid: caller.gid });
        Some(move |mode| config.sockets.bind(path.clone(), kind, mode, owner))
    }

    /// Keeps the guest from giving a host's socket a path that a rule allows. An exchange may move
    /// any kind of file the other way.
    pub fn check_socket_move(
        &self,
        id: NodeId,
        parent: NodeId,
        name: &Name,
        is_exchange: bool,
    ) -> Result<()> {
        let sockets = &self.config.sockets;
        if !sockets.has_guarded_paths() {
            return Ok(());
        }
        if !is_exchange
            && !matches!(self.nodes.get(id)?.kind, FileType::Socket | FileType::Directory)
        {
            return Ok(());
        }
        let (from, to) =
            (self.path_in_view(id)?, self.path_in_view(parent)?.join(name.as_bytes())?);
        if sockets.forbids_move(&from, &to) { Err(Errno::ACCESS) } else { Ok(()) }
    }
}
