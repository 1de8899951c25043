//! Has the kernel destroy the VM in the background, once the machine has ended.
//!
//! Whoever drops the last reference to a VM waits for several grace periods, and the sandbox's end
//! would wait with it. A file that is registered with an io_uring is dropped by a kernel worker.

use std::io;
use std::os::fd::AsRawFd;

use kvm_ioctls::VmFd;
use rustix::io_uring::{IoringRegisterOp, io_uring_register, io_uring_setup};
use rustix::mm::{MapFlags, ProtFlags};

use crate::machine::ram::PAGE;

/// Only a mapping keeps the ring, so the jailed process has no descriptor to use it by.
/// This fails where io_uring is turned off, and the end then merely takes longer.
pub fn defer(vm: &VmFd) -> io::Result<()> {
    // SAFETY: the parameters are all zero, and so name no descriptor and no memory.
    let ring = unsafe { io_uring_setup(1, &mut Default::default()) }?;
    let file = vm.as_raw_fd();
    // SAFETY: the kernel reads one descriptor, which is open.
    unsafe {
        io_uring_register(&ring, IoringRegisterOp::RegisterFiles, (&raw const file).cast(), 1)
    }?;
    let anywhere = std::ptr::null_mut();
    // SAFETY: the mapping is new, and is never touched.
    unsafe { rustix::mm::mmap(anywhere, PAGE, ProtFlags::empty(), MapFlags::SHARED, &ring, 0) }?;
    Ok(())
}
