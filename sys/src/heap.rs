//! Controls when glibc's allocator gives memory back to the kernel.

/// Keeps up to `bytes` of freed memory for reuse, rather than faulting it in again and again.
pub fn retain(bytes: i32) {
    // SAFETY: the arguments are integers, and a refused value leaves the default in place.
    unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, bytes) };
}

/// Gives back every free page.
pub fn trim() {
    // SAFETY: malloc_trim(3) has no preconditions, and touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}
