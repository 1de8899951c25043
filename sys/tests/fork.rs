//! Checks that a process forks only while it has one thread. The cases run in turn on the main thread.

use std::collections::BTreeMap;
use std::io;
use std::thread;

use agentvm_sys::process::{Child, CloneFlags, fork, fork_into};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

fn main() {
    a_fork_just_after_a_thread_has_finished_works();
    a_fork_beside_a_running_thread_is_refused();
    // Seccomp filters cannot be removed, so the cases that add one come last.
    deny(libc::SYS_unshare);
    a_fork_just_after_a_thread_has_finished_works();
    deny(libc::SYS_openat);
    assert_refused(fork(|| Ok(0)), "count threads before a fork");
    println!("fork: ok");
}

fn a_fork_just_after_a_thread_has_finished_works() {
    for _ in 0..50 {
        thread::spawn(|| ()).join().unwrap();
        assert_eq!(fork(|| Ok(7)).unwrap().wait().unwrap(), 7);
        // A scope returns once the closure has, which is before the thread ends.
        thread::scope(|scope| drop(scope.spawn(|| ())));
        assert_eq!(fork(|| Ok(7)).unwrap().wait().unwrap(), 7);
    }
}

/// Each refusal takes the whole timeout, so the three are tried at once.
fn a_fork_beside_a_running_thread_is_refused() {
    const REASON: &str = "another thread is running";
    thread::scope(|scope| {
        scope.spawn(|| assert_refused(fork(|| Ok(0)), REASON));
        scope.spawn(|| assert_refused(fork_into(CloneFlags::empty(), None, || Ok(0)), REASON));
        scope.spawn(|| {
            deny(libc::SYS_unshare);
            assert_refused(fork(|| Ok(0)), REASON);
        });
    });
}

fn assert_refused(outcome: io::Result<Child>, reason: &str) {
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

/// Makes one system call fail with `EPERM` for this thread and those that it starts.
fn deny(call: libc::c_long) {
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let rules = BTreeMap::from([(call, Vec::new())]);
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
